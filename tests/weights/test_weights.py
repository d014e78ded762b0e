"""The compressed formats as `Weight`s, against NumPy on the matrices that went in."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import reference, relative_error

from calm_jax import InputError
from calm_jax.kernels import vocabulary
from calm_jax.kernels.packed_matmul import xla
from calm_jax.weights import Lossless, LowBit
from calm_jax.weights.dfloat11 import Stream

EVERY_PATTERN = np.arange(2**16, dtype=np.uint16)


def bits_of(matrix):
    return np.asarray(matrix).view(np.uint16)


def random_matrix(*shape):
    return (0.1 * np.random.default_rng(0).standard_t(5, shape)).astype(jnp.bfloat16)


def huffman(matrix):
    return Stream.encode([matrix.T]).split([matrix.T.shape])[0].T


def low_bit(inputs, outputs, bits=3, size=32):
    """With both a scale for each input and an order of them."""
    rng = np.random.default_rng(0)
    integers = rng.integers(8, size=(inputs, outputs), dtype=np.uint8)
    groups = np.arange(inputs) // size
    zeros = rng.integers(8, size=(groups[-1] + 1, outputs))
    scales = rng.uniform(size=zeros.shape).astype(jnp.bfloat16)
    order, factors = rng.permutation(inputs), rng.uniform(1, 2, inputs).astype(np.float32)
    matrix = np.empty((inputs, outputs))
    matrix[order] = (integers - zeros[groups]) * np.float64(scales)[groups]
    options = {"bits": bits, "group_size": size, "order": order, "input_scales": factors}
    return LowBit.from_integers(integers, scales, zeros, **options), factors[:, None] * matrix


@pytest.fixture(params=["lossless", "dfloat11", "low-bit"])
def table(request, monkeypatch):
    """A table of 300 rows of 136, which takes several slabs, and its values."""
    monkeypatch.setattr(xla, "_CPU_SLAB", 2**12)
    if request.param == "low-bit":
        weight, matrix = low_bit(136, 300)
    else:
        matrix = random_matrix(136, 300)
        matrix[::7, ::2] *= 2.0**-30  # more patches than are added at once
        weight = (Lossless.encode if request.param == "lossless" else huffman)(matrix)
    return jax.device_put(weight.T), np.float64(matrix).T


def test_every_operation_of_a_weight(table):
    weight, matrix = table
    rng = np.random.default_rng(1)
    x, y, ids = rng.normal(size=(3, 136)), rng.normal(size=(3, 300)), np.array([[299, 0, -2, 0]])

    @jax.jit
    def operations(weight):
        def loss(x):
            return vocabulary.cross_entropy(x, weight.as_table(), ids[0, :3] % 300, chunk=256).sum()

        logits = jax.vmap(lambda row: weight.matmul(row, transposed=True))(jnp.asarray(x))
        return logits, weight.matmul(jnp.asarray(y)), weight.take(ids), jax.grad(loss)(x)

    odds = np.exp(x @ matrix.T)
    gradient = odds / odds.sum(1, keepdims=True) @ matrix - matrix[ids[0, :3]]
    expected = x @ matrix.T, y @ matrix, matrix[ids], gradient
    for found, wanted in zip(operations(weight), expected, strict=True):
        assert relative_error(found, wanted) < 1e-5
    assert weight.shape == matrix.shape


def test_bfloat16_scales_expand_at_the_size_of_a_real_key_projection():
    """Gathering these scales as bfloat16 makes LLVM abort, at its default optimisation."""
    weight, matrix = low_bit(576, 192, bits=4, size=128)
    options = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    expand = jax.jit(LowBit.materialize, compiler_options=options)
    assert relative_error(expand(weight), matrix) < 1e-6


SPECIAL = [0x0000, 0x8000, 0x0001, 0x807F, 0x7F80, 0xFF80, 0x7FC0, 0xFFFF, 0x7F81, 0x3F80]


@pytest.mark.parametrize(
    "bits",
    [
        EVERY_PATTERN.reshape(256, 256),
        np.random.default_rng(0).permutation(EVERY_PATTERN).reshape(256, 256),
        np.tile(np.uint16(SPECIAL), (45, 1)),  # each output is one constant
        np.resize(np.uint16(SPECIAL), (10, 45)).T,
        np.zeros((1, 1), np.uint16),
    ],
    ids=["in order", "shuffled", "constants", "mixed", "one zero"],
)
def test_lossless_keeps_every_bit(bits):
    assert np.array_equal(bits_of(Lossless.encode(bits.view(jnp.bfloat16)).materialize()), bits)


def skewed():
    """Exponents in Fibonacci's proportions, whose codes take three tables."""
    counts = [1, 1]
    while len(counts) < 20:
        counts.append(counts[-1] + counts[-2])
    exponents = np.repeat(np.arange(100, 120, dtype=np.uint16), counts)
    return np.random.default_rng(0).permutation(exponents << 7).reshape(110, 161)


@pytest.mark.parametrize(
    "bits",
    [
        EVERY_PATTERN[EVERY_PATTERN >> 7 & 255 < 240].reshape(240, 256),
        np.full((3, 5), 0x8000, np.uint16),
        skewed(),
    ],
    ids=["every pattern that it holds", "constant", "long codes"],
)
def test_dfloat11_keeps_every_bit_and_writes_the_published_layout(bits):
    stream = Stream.encode([bits.view(jnp.bfloat16)])
    assert np.array_equal(decode_by_hand(stream), bits.ravel())
    assert np.array_equal(bits_of(stream.split([bits.shape])[0].materialize()), bits)


def decode_by_hand(stream):
    """As DFloat11's kernel does: each 8 bytes from their gap, each block from its position."""
    text, gaps = ("".join(map("{:08b}".format, a)) for a in (stream.encoded_exponent, stream.gaps))
    luts, positions = stream.luts.tolist(), stream.output_positions.view("<u4")
    chunks, text, exponents = -(-len(text) // 64), text + "0" * 128, []
    assert len(gaps) == 5 * 512 * (len(positions) - 1)
    for chunk in range(chunks):
        assert chunk % 512 or positions[chunk // 512] == len(exponents)
        at = 64 * chunk + int(gaps[5 * chunk : 5 * chunk + 5], 2)
        while at < 64 * (chunk + 1):
            symbol, byte = 256, at
            while symbol >= 240:
                symbol, byte = luts[256 - symbol][int(text[byte : byte + 8], 2)], byte + 8
            exponents.append(symbol)
            at += luts[-1][symbol]
    rest = stream.sign_mantissa.astype(np.uint16)
    return (rest & 128) << 8 | np.uint16(exponents[: positions[-1]]) << 7 | rest & 127


def published():
    arrays = np.load(reference("dfloat11.npz"))
    return Stream(*(arrays[name] for name in Stream._fields)), [arrays["first"], arrays["second"]]


def test_a_stream_from_dfloat11s_own_encoder_is_read():
    stream, matrices = published()
    assert np.array_equal(decode_by_hand(stream), np.concatenate(matrices, None))
    for weight, bits in zip(stream.split([m.shape for m in matrices]), matrices, strict=True):
        assert np.array_equal(bits_of(weight.materialize()), bits)


def test_a_stale_link_where_no_code_leads_is_no_damage():
    """DFloat11 fills the entries of its end mark with whichever came before them."""
    bits = np.full((3, 5), 0x3F80, np.uint16)
    stream = Stream.encode([bits.view(jnp.bfloat16)])
    luts = np.stack([stream.luts[0], np.full(256, 255, np.uint8), stream.luts[1]])
    luts[0, 128:] = 255  # the only code is 0
    [weight] = stream._replace(luts=luts).split([bits.shape])
    assert np.array_equal(bits_of(weight.materialize()), bits)


# Any byte is a valid sign and fraction, so only a checksum guards the values of `sign_mantissa`.
@pytest.mark.parametrize(
    ("name", "damage"),
    [(name, "cut off") for name in Stream._fields]
    + [(name, "zeroed") for name in Stream._fields if name != "sign_mantissa"],
)
def test_a_stream_that_contradicts_itself_is_refused(name, damage):
    stream, matrices = published()
    array = getattr(stream, name)
    array = array[: len(array) // 3] if damage == "cut off" else np.zeros_like(array)
    with pytest.raises(InputError, match=r"^its "):
        stream._replace(**{name: array}).split([m.shape for m in matrices])


@pytest.mark.parametrize("encode", [Lossless.encode, huffman])
def test_float32_is_never_rounded_silently(encode):
    with pytest.raises(InputError, match="`dtype` bfloat16"):
        encode(np.full((2, 2), 0.1, np.float32))


def test_the_way_that_a_tpu_takes_outputs_gives_the_same(monkeypatch):
    monkeypatch.setattr(xla, "target_device", lambda: SimpleNamespace(platform="tpu"))
    matrix, outputs = random_matrix(5, 9), np.array([8, 0, 8])
    assert np.array_equal(xla.take_columns(jnp.asarray(matrix), outputs), matrix[:, outputs])
