"""Runs the samples that torch tests its own operations on, with placeholders for their tensors. Takes a device."""

import json
import sys
import warnings
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import simulator.offloading.engine  # noqa: F401 (it registers the intercepts)
from simulator.devices.base import GPU_ALIGNMENT
from simulator.errors import RunError
from simulator.offloading.placeholder import Placeholder
from simulator.offloading.weights import Layout

MODES = ["enable_grad", "no_grad", "inference_mode", "no_grad+autocast", "inference_mode+autocast"]
SAMPLES = 5  # of each operation, dtype and requires_grad
# Their results differ from call to call: they are not initialised, or LAPACK's gelsy reads memory that is not.
UNREPEATABLE = ("empty", "lstsq")


@contextmanager
def entered(mode, device):
    with ExitStack() as stack:
        for name in mode.split("+"):
            stack.enter_context(torch.autocast(device) if name == "autocast" else getattr(torch, name)())
        yield


class Block:
    def __init__(self, tensor):
        self.storage = tensor.untyped_storage()
        self.nbytes, self.lead = self.storage.nbytes(), self.storage.data_ptr() % GPU_ALIGNMENT


def lend(blocks, operate):
    return operate({block: block.storage for block in blocks})


def could_be_a_weight(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and leaf.numel()


def placeholder_for(leaf):
    placeholder = Placeholder.laid_out("weight", Block(leaf), lend, Layout.of(leaf), leaf.device, leaf.requires_grad)
    return placeholder.conj() if leaf.is_conj() else placeholder


def result(operation, leaves, spec, streamed):
    leaves = [placeholder_for(leaf) if index in streamed else leaf for index, leaf in enumerate(leaves)]
    first, args, kwargs = tree_unflatten(leaves, spec)
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(0)
    return tree_map_only(Placeholder, torch.clone, operation(first, *args, **kwargs))


def require_same(got, expected):
    leaves, others = tree_flatten(got)[0], tree_flatten(expected)[0]
    for leaf, other in zip(leaves, others, strict=True):
        if isinstance(leaf, torch.Tensor) or leaf != other:
            torch.testing.assert_close(leaf, other, rtol=0, atol=0, equal_nan=True)


def outcomes(operation, sample, device):
    """None for each use that is exact, and otherwise what went wrong."""
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    weights = [index for index, leaf in enumerate(leaves) if could_be_a_weight(leaf)]
    call = partial(result, operation, leaves, spec)
    for mode in MODES:
        with entered(mode, device):
            try:
                require_same(expected := call(()), call(()))
            except Exception:  # torch cannot run this sample in this mode, or does not repeat itself.
                continue
            for streamed in {tuple(weights), *((index,) for index in weights[:3])} - {()}:
                try:
                    with suppress(RunError):  # a write
                        require_same(call(streamed), expected)
                        yield None
                except Exception as error:
                    yield f"{mode}, arguments {streamed} of {sample.summary()}: {error}"


def conjugated(value):
    return value.conj() if could_be_a_weight(value) else value


def samples(operation, device):
    supported = operation.supported_dtypes(device)
    dtypes = [each for each in (torch.float32, torch.bfloat16, torch.complex64) if each in supported] or [
        each for each in (torch.int64,) if each in supported
    ]
    for dtype, requires_grad in product(dtypes, (False, True)):
        if not requires_grad or (dtype == torch.float32 and operation.supports_autograd):
            every = list(operation.sample_inputs(device, dtype, requires_grad=requires_grad))
            yield from (chosen := every[:: max(1, len(every) // SAMPLES)])
            if dtype.is_complex:
                yield from (sample.transform(conjugated) for sample in chosen)


def sweep(device):
    from torch.testing._internal.common_methods_invocations import op_db

    faults, compared = {}, 0
    for operation in op_db:
        if not any(word in operation.name for word in UNREPEATABLE):
            seen = [each for sample in samples(operation, device) for each in outcomes(operation, sample, device)]
            compared += bool(seen)
            if fault := next(filter(None, seen), None):
                faults[operation.full_name] = fault
    return {"operations": compared, "faults": faults}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(json.dumps(sweep(sys.argv[1]), indent=1))
