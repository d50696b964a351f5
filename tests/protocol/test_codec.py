"""Seeded property tests of packing, quantising and adding up, against plain Python."""

import numpy as np
import pytest

from fedshot.errors import FedshotError
from fedshot.protocol.bits import Layout
from fedshot.protocol.noise import Noise, worker_keys
from fedshot.protocol.tally import FixedPoint, Tally
from fedshot.uplinks.quantiser import Quantiser
from made_up import contents

seeds = pytest.mark.parametrize("seed", range(20))


def random_layout(rng):
    widths = rng.integers(0, rng.choice([3, 12, 63]), rng.integers(1, 30))
    sizes = [2, *(int(rng.integers(2**width // 2, 2**width)) + 1 for width in widths)]
    codes = rng.integers(0, sizes, (20, len(sizes)))
    codes[0], codes[1] = 0, np.array(sizes) - 1
    return Layout(sizes), codes


def noise(workers, seed=0):
    return Noise.seeded(seed, np.arange(workers, dtype=np.uint64))


@seeds
def test_fields_are_packed_in_order_with_the_highest_bit_first(seed):
    layout, codes = random_layout(np.random.default_rng(seed))
    payloads = layout.pack(codes)
    widths = [(size - 1).bit_length() for size in layout.sizes.tolist()]
    for row, payload in zip(codes.tolist(), payloads, strict=True):
        bits = "".join(f"{code:0{width}b}" for code, width in zip(row, widths, strict=True) if width)
        assert "".join(f"{byte:08b}" for byte in payload) == bits + "0" * (-len(bits) % 8)
        assert layout.bits == len(bits)
    assert (layout.unpack(payloads) == codes).all()


@seeds
def test_any_bytes_are_faulty_or_pack_back_to_themselves(seed):
    rng = np.random.default_rng(seed)
    layout, codes = random_layout(rng)
    payloads = np.repeat(layout.pack(codes[2:3]), 8 * layout.bytes, axis=0)
    payloads ^= np.packbits(np.eye(8 * layout.bytes, dtype=np.uint8), axis=1)  # each with one bit flipped
    padded, unpacked = layout.badly_padded(payloads), layout.unpack(payloads)
    assert (padded == (np.arange(len(payloads)) >= layout.bits)).all()
    valid = ~padded & ~layout.impossible(unpacked)
    assert (layout.pack(unpacked[valid]) == payloads[valid]).all()


@pytest.mark.parametrize("code", [-1, 5])
def test_a_code_outside_its_field_is_never_packed(code):
    with pytest.raises(FedshotError, match="does not fit"):
        Layout([4, 5]).pack(np.array([[0, code]]))


@seeds
def test_a_quantiser_is_unbiased_with_the_stated_variance(seed):
    rng, draws = np.random.default_rng(seed), 20_000
    scales = np.exp(rng.normal(0, 2, rng.integers(1, 12)))
    bits = 3 + len(scales) + int(rng.integers(0, 4 * len(scales)))
    quantiser = Quantiser.within(bits, scales, smallest=0.5, largest=50, bounded=False)
    assert Layout(quantiser.sizes).bits == bits
    value = scales * rng.uniform(-1, 1, len(scales)) * rng.choice([0, 0.01, 1, 50])
    codes = quantiser.encode(np.tile(value, (draws, 1)), noise(draws, seed))
    step = quantiser.bound(codes)[0] * np.sqrt(12 * quantiser.variances)
    errors = (quantiser.decode(codes, noise(draws, seed)) - value) / step
    assert np.abs(errors).max() <= 0.5 + 1e-9
    assert np.abs(errors.mean(axis=0)).max() < 4.5 / np.sqrt(12 * draws)
    assert errors.var(axis=0) == pytest.approx(1 / 12, rel=0.05)
    assert not quantiser.clipped(codes).any()


def test_a_vector_past_the_last_bound_is_counted_and_keeps_its_direction():
    quantiser = Quantiser(widths=[16, 16], scales=[1.0, 1.0], bounds=[1.0, 4.0])
    codes = quantiser.encode(np.array([[40.0, -10], [4, -1]]), noise(2))
    assert quantiser.clipped(codes).tolist() == [1, 0]
    assert quantiser.decode(codes, noise(2)) == pytest.approx(np.array([[4, -1], [4, -1]]), abs=1e-3)


@seeds
def test_a_tally_holds_exact_sums_however_it_is_split(seed):
    rng, count = np.random.default_rng(seed), 300
    largest, columns = rng.choice([10, 2**40, 2**63 - 1]), rng.choice([1, 3, 20])
    values = rng.integers(-largest, largest, (count, columns))
    groups = rng.integers(0, rng.choice([1, 7, 1024]), count)
    cells = rng.integers(0, rng.choice([1, 30, 2**52]), count)
    expected = {}
    for key, row in zip(
        zip(cells.tolist(), groups.tolist(), strict=True), values.astype(object), strict=True
    ):
        expected[key] = expected.get(key, 0) + row

    parts = np.split(rng.permutation(count), np.sort(rng.choice(range(1, count), 3, replace=False)))

    def tally_of(part):
        table = FixedPoint(high=values[part] >> 32, low=values[part] & (2**32 - 1))
        return Tally.of(len(part), groups[part], {"values": table}, cells[part])

    tally = Tally.merge(map(tally_of, parts))
    assert contents(tally) == contents(tally_of(np.arange(count)))
    assert list(zip(tally.cells, tally.groups, strict=True)) == sorted(expected)
    sums = tally.tables["values"].high.astype(object) * 2**32 + tally.tables["values"].low.astype(object)
    assert sums.tolist() == [expected[key].tolist() for key in sorted(expected)]


def test_public_noise_follows_the_published_hashes():
    assert worker_keys([b"a", b"foobar"]).tolist() == [0xAF63DC4C8601EC8C, 0x85944171F73967E8]  # FNV-1a
    from_zero = Noise(np.zeros(1, np.uint64))
    assert from_zero.words(2).tolist() == [[0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]]  # SplitMix64
    assert (noise(5).words_by_place(3) == noise(5).words(3).T).all()
