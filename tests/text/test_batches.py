from types import SimpleNamespace

import numpy as np
import pytest

from calm_jax.data.batches import training_batches
from calm_jax.data.shards import Mixture
from calm_jax.text.packing import pack

EOS, PAD = 1, 2


def batches(stream, steps, packing="documents", seed=0, rows=None, other=None):
    tokenizer = SimpleNamespace(eos=EOS, pad=PAD)
    corpora = [
        SimpleNamespace(train=s, tokenizer=tokenizer, has_pairs=False)
        for s in (stream, other)
        if s is not None
    ]
    mixture = Mixture(corpora, [0.75, 0.25][: len(corpora)])
    options = {"batch_size": 5, "window": 16, "packing": packing, "block_size": 4, "seed": seed}
    return np.stack(list(training_batches(mixture, **options, steps=steps, rows=rows)))


def test_pack_by_hand():
    tokens = np.array([7, EOS, 8, 9, 10, EOS, 11])
    packed = pack(tokens, "documents", 4, eos=EOS, pad=PAD).tolist()
    assert packed == [7, EOS, PAD, PAD, 8, 9, 10, EOS, 11, PAD, PAD, PAD]
    assert pack(tokens, "paper", 4, eos=EOS, pad=PAD).tolist() == [7, 8, 9, 10, 11]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_random_padding_keeps_every_token_and_uses_every_offset(size):
    rng = np.random.default_rng(size)
    tokens = rng.choice([EOS, 5, 6, 7], 2000)
    packed = pack(tokens, "documents", size, eos=EOS, pad=PAD, rng=rng)
    np.testing.assert_array_equal(packed[packed != PAD], tokens)
    blocks = packed.reshape(-1, size)
    assert (blocks[:, 1:][blocks[:, :-1] == EOS] == PAD).all()
    assert set((blocks != PAD).argmax(1)) == set(range(size))
    assert (blocks != PAD).any(1).all()


def test_a_batch_depends_on_seed_and_step_alone():
    stream = np.arange(3, 403)
    whole = batches(stream, range(12))
    np.testing.assert_array_equal(batches(stream, range(7, 12)), whole[7:])
    assert (batches(stream, range(12), seed=1) != whole).any()


def test_an_epoch_sees_each_token_once_in_a_new_order():
    stream = np.arange(3, 403)
    first, second = batches(stream, range(10), "paper").reshape(2, -1)
    assert sorted(first) == sorted(second) == stream.tolist()
    assert (first != second).any()


def test_padding_starves_no_token():
    stream = np.where(np.arange(400) % 5 == 4, EOS, np.arange(3, 403))
    assert set(batches(stream, range(200)).ravel()) == {*stream, PAD}


def test_a_host_reads_only_its_rows():
    class Counted:
        tokens = 0

        def __len__(self):
            return len(stream)

        def __getitem__(self, span):
            self.tokens += len(stream[span])
            return stream[span]

    stream, counted = np.arange(3, 403), Counted()
    part = batches(counted, range(6), rows=[1, 4])
    np.testing.assert_array_equal(part, batches(stream, range(6))[:, [1, 4]])
    assert counted.tokens == 6 * 2 * 16


def test_a_mixture_keeps_its_shares_and_resumes():
    small, large = np.full(100, 7), np.arange(10, 5000)
    whole = batches(small, range(40), other=large)
    assert (whole[..., -1] == 7).mean() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_array_equal(batches(small, range(13, 40), other=large), whole[13:])
