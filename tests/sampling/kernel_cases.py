"""The Triton kernel without a GPU: `interpret` runs it in Triton's interpreter, and `build` compiles it for an H100."""

import sys
from unittest import mock

import torch

from coach.models.attention import AttentionOptions

CASES = {
    "plain": {},
    "one split": {"past": [40] * 4, "splits": 1},
    "a window within a shared page": {"window": 21},
    "soft cap and sinks": {"softcap": 2.0, "sinks": True, "window": 50},
    "a head size that 8 does not divide": {"size": 20, "heads": 2},
    "half precision": {"dtype": torch.float16},
}


def inputs(past=(37, -1, 0, 48, 70), heads=6, size=16, dtype=torch.float32, sinks=False, page=16, splits=0, **options):
    """Rows of two key heads, of which the long ones share their first two pages, and what plain attention gives."""
    torch.manual_seed(0)
    width = max(past) // page + 1
    table = torch.randperm(len(past) * width, dtype=torch.int32).view(len(past), width)
    table[torch.tensor(past) >= 2 * page, :2] = table[0, :2].clone()
    cache = torch.randn(table.numel(), 2, 2, page, size).to(dtype)
    q, k, v = (torch.randn(len(past), count, size).to(dtype) for count in (heads, 2, 2))
    options = AttentionOptions(0.3, sinks=torch.randn(heads).to(dtype) if sinks else None, **options)
    stored, expected = cache.clone(), torch.zeros(q.shape)
    for row, length in enumerate(past):
        if length < 0:
            continue
        stored[table[row, length // page], :, :, length % page] = torch.stack([k[row], v[row]])
        held = stored[table[row]].movedim(0, 2).flatten(2, 3)[:, :, : length + 1][:, :, -(options.window or 10**9) :]
        keys, values = held.float().repeat_interleave(heads // 2, dim=1)
        scores = (keys @ q[row, :, :, None].float())[..., 0] * options.scale
        scores = (scores / options.softcap).tanh() * options.softcap if options.softcap else scores
        extra = options.sinks.float()[:, None] if sinks else torch.empty(heads, 0)
        expected[row] = (torch.cat([scores, extra], 1).softmax(1)[:, None, : scores.shape[1]] @ values)[:, 0]
    return (q, k, v, cache, table, torch.tensor(past), options), stored, expected


def check(attention, device="cpu", **case):
    """`attention` takes the arguments of `by_page`."""
    (*tensors, options), stored, expected = inputs(**case)
    tensors = [tensor.to(device) for tensor in tensors]
    output = attention(*tensors, options._replace(sinks=None if options.sinks is None else options.sinks.to(device)))
    live, rounding = tensors[-1].cpu() >= 0, 1e-5 if output.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(output.float().cpu()[live], expected[live], atol=rounding, rtol=0)
    assert output.isfinite().all()
    assert tensors[3].cpu().equal(stored)


def check_kernel(device="cpu", **case):
    from coach.sampling import kernels

    def kernel(q, k, v, cache, table, past, options):
        address = torch.tensor([cache.data_ptr()], device=device)
        return kernels.paged_attention(q, k, v, address, cache.shape[3], table, past, options)

    with mock.patch.object(kernels, "MAX_SPLITS", case.get("splits", 2 if device == "cpu" else kernels.MAX_SPLITS)):
        check(kernel, device, **case)


def interpret():
    from triton.runtime import interpreter

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)  # its `int(array)` fails from NumPy 2.4 on
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor
    for name, case in CASES.items():
        check_kernel(**case)
        print(name)


def build():
    """Each launch is compiled for the arguments that it would get, and prints its shared memory."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    from coach.sampling import kernels

    def compile_instead(function, *args, grid, warmup, num_stages=2, **constants):
        values = dict(zip(function.arg_names, args, strict=False))
        constants |= {name: None for name, value in values.items() if value is None}
        signature = {
            name: "constexpr" if name in constants else mangle_type(values[name]) for name in function.arg_names
        }
        source = triton.compiler.ASTSource(function, signature, constants)
        built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": num_stages})
        print(function.__name__, len(built.asm["cubin"]), built.metadata.shared)

    with mock.patch.object(JITFunction, "run", compile_instead):
        (q, k, v, _, table, past, options), *_ = inputs(size=128, dtype=torch.bfloat16, sinks=True, softcap=2, window=9)
        kernels.paged_attention(q, k, v, past[:1], 64, table, past, options)


if __name__ == "__main__":
    {"interpret": interpret, "build": build}[sys.argv[1]]()
