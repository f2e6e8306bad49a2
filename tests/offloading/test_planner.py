import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simulator.offloading.planner import (
    POLICIES,
    Demand,
    default_budgets,
    make_plan,
    smallest_gpu_budget,
    with_room_for_shared,
)
from tracereel import TracereelError


def stack(blocks=6):
    sizes = {"embed": 50, **{str(i): 10 for i in range(blocks)}}
    return Demand(sizes, [*([name] for name in sizes), ["embed"]])


@st.composite
def demands(draw):
    sizes = dict(zip("abcdefg", draw(st.lists(st.integers(1, 60), min_size=1, max_size=7)), strict=False))
    names = st.sampled_from(list(sizes))
    extra = draw(st.lists(st.lists(names, min_size=1, max_size=2, unique=True), max_size=2))
    return Demand(sizes, [*([name] for name in sizes), *extra], draw(st.sets(names, max_size=1)), draw(st.sets(names)))


def test_the_shared_unit_and_the_first_blocks_stay():
    plan = make_plan(stack(), gpu=85, cpu=25)
    assert (plan.on_gpu, plan.gpu_slot, plan.on_cpu, plan.cpu_slot) == (["embed", "0", "1"], 10, ["2"], 10)


def test_no_slot_is_reserved_where_everything_fits():
    assert make_plan(stack(), gpu=110, cpu=100).gpu_slot == 0
    assert make_plan(stack(), gpu=85, cpu=40).cpu_slot == 0


def test_the_smallest_budget_streams_even_the_largest_unit():
    plan = make_plan(stack(), gpu=50, cpu=20)
    assert (plan.on_gpu, plan.gpu_slot, plan.cpu_slot) == ([], 50, 10)


def test_default_budgets_spill_but_work():
    assert default_budgets(stack(35)) == (200, 100)
    assert default_budgets(stack(1)) == (50, 15)


def test_prefetch_reserves_slots_where_it_can_and_spreads_the_layers_that_stay():
    plan = make_plan(stack(9), gpu=100, cpu=0, prefetch=2)
    assert (plan.on_gpu, plan.gpu_slot, plan.room_ahead) == (["embed", "3", "6"], 30, 2)
    assert make_plan(stack(9), gpu=70, cpu=0, prefetch=2).room_ahead == 1


def test_prefetch_gets_no_slots_that_would_push_out_two_large_tables():
    demand = Demand(sizes := {"embed": 50, "0": 10, "1": 10, "2": 10, "head": 50}, [[name] for name in sizes])
    plan = make_plan(demand, gpu=115, cpu=0, prefetch=1)
    assert (plan.on_gpu, plan.gpu_slot, plan.room_ahead) == (["embed", "head"], 10, 0)
    assert make_plan(demand, gpu=100, cpu=0, prefetch=1).room_ahead == 1  # Both tables cannot stay in any case.


@pytest.mark.parametrize(("blocks", "half", "budget"), [(35, 200, 200), (6, 55, 70), (2, 50, 60), (1, 50, 50)])
def test_the_default_budget_keeps_a_shared_table_and_still_spills(blocks, half, budget):
    assert with_room_for_shared(stack(blocks), half) == budget


def test_it_does_so_beside_a_head_of_the_same_size_too():
    demand = Demand({"embed": 50, "0": 10, "head": 50}, [["embed"], ["embed"], ["0"], ["head"]])
    assert with_room_for_shared(demand, 55) == 100


@given(demands(), st.integers(0, 300), st.integers(0, 200), st.sampled_from(POLICIES), st.integers(0, 3))
def test_plans_keep_their_budgets_and_every_layer_can_run(demand, spare, cpu, policy, prefetch):
    gpu = smallest_gpu_budget(demand) + spare
    plan = make_plan(demand, gpu, cpu, policy, prefetch)
    assert demand.bytes_of(plan.on_gpu) + plan.gpu_slot <= gpu
    assert demand.bytes_of(plan.on_cpu) + plan.cpu_slot <= cpu
    assert set(plan.on_gpu).isdisjoint(plan.on_cpu)
    assert all(demand.bytes_of(set(group) - set(plan.on_gpu)) <= plan.gpu_slot for group in demand.groups)
    assert (plan.gpu_slot == 0) == (gpu >= demand.total)


@given(demands())
def test_no_placement_works_below_the_smallest_budget(demand):
    subsets = (set(s) for size in range(8) for s in itertools.combinations(demand.sizes, size))
    least = min(
        demand.bytes_of(kept) + max(demand.bytes_of(set(group) - kept) for group in demand.groups) for kept in subsets
    )
    assert smallest_gpu_budget(demand) == least
    with pytest.raises(TracereelError, match=rf"\({least} bytes\)"):
        make_plan(demand, least - 1, 0)
