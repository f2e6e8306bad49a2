import pytest
from hypothesis import given
from hypothesis import strategies as st

from simulator.sizes import parse_size
from simulator.trace.quantities import format_at_least, format_bytes, format_difference
from tracereel import TracereelError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2GB", 2 * 10**9),
        ("2 G", 2 * 10**9),
        ("1.5GiB", 3 * 2**29),
        ("512B", 512),
        ("2e9", 2 * 10**9),
        ("40%", 400),
        (" 40 % ", 400),
        (".5kB", 500),
        ("4.35MB", 4_350_000),
        ("1Mi", 2**20),
        ("0", 0),
        ("64 bytes", 64),
    ],
)
def test_sizes_read_the_same_in_any_letter_case(text, expected):
    assert {parse_size(form).of(1000) for form in (text, text.lower(), text.upper(), text.swapcase())} == {expected}


@pytest.mark.parametrize("number", [2_000_000_000, 2e9])
def test_numbers_are_bytes(number):
    assert parse_size(number).of(0) == 2 * 10**9


@pytest.mark.parametrize(
    "text", ["", "GB", "-1GB", "1,5GB", "2XB", "nan", "inf", "0.4", 0.4, "1e999", True, "9" * 5000]
)
def test_what_is_no_size_is_refused_with_an_example(text):
    with pytest.raises(TracereelError, match="GB"):
        parse_size(text)


@given(st.integers(1, 10**14))
def test_a_suggested_budget_is_enough_and_not_much_more(size):
    assert size <= parse_size(format_at_least(size)).of(0) <= size * 1.1


@pytest.mark.parametrize(
    ("size", "text"), [(0, "0 B"), (999_999, "1 MB"), (7_080_192, "7.1 MB"), (497_759_232, "498 MB")]
)
def test_sizes_are_shown_in_decimal_units(size, text):
    assert format_bytes(size) == text


@pytest.mark.parametrize(
    ("larger", "smaller", "difference"),
    [
        ("26.6MB", "13MB", "14 MB"),
        ("18.6MB", "13MB", "5.6 MB"),
        ("26.3MB", "26MB", "300 kB"),
        ("1.24GB", "1GB", "240 MB"),
    ],
)
def test_a_difference_is_rounded_like_the_size_that_it_is_taken_from(larger, smaller, difference):
    assert format_difference(*(parse_size(size, "size").of(0) for size in (larger, smaller))) == difference
