from typing import Annotated

from typer import Option

import calm_jax
from calm_jax.cli import options
from calm_jax.cli.flags import with_flags
from calm_jax.cli.output import describe_brier, describe_reconstruction, report
from calm_jax.eval.scores import PerplexityScores, ReconstructionScores, Scores
from calm_jax.settings.evaluation import Evaluating
from calm_jax.settings.generation import Loading


@with_flags
def command(
    model: options.Model,
    data: Annotated[
        list[str],
        Option(metavar="INPUT", help="A prepared folder (its validation split), or text files."),
    ],
    settings: Evaluating,
    loading: Loading,
    as_json: options.Json = False,
) -> None:
    """Score a model: Brier-1 to -4 and BrierLM, perplexity, or an autoencoder's reconstruction."""
    from calm_jax.io.load import opened

    is_packed = loading.weight_dtype == "bfloat16"  # for the CPU kernel
    with opened(model, loading, for_decoding=is_packed) as loaded:
        scores = calm_jax.evaluate(loaded.model, loaded.tokenizer, data, **settings.keywords())
    text = _describe(scores)
    if str(settings.kv).lower() != "exact":
        text += f"\nEach position reads its past from a {settings.kv} cache."
    report(scores, text, as_json)


def _describe(scores: Scores) -> str:
    if isinstance(scores, PerplexityScores):
        return _describe_perplexity(scores)
    if isinstance(scores, ReconstructionScores):
        return f"{describe_reconstruction(scores)}\n{_describe_latents(scores)}"
    return describe_brier(scores)


def _describe_perplexity(scores: PerplexityScores) -> str:
    stderr = scores.cross_entropy_stderr
    error = "" if stderr is None else f" ± {stderr:.4f}"
    return (
        f"Perplexity {scores.perplexity:.2f}; cross-entropy {scores.cross_entropy:.4f}{error} nats"
        f"\nProtocol: {scores.tokens:,} tokens in {scores.windows:,} windows of at most "
        f"{scores.window}."
    )


def _describe_latents(scores: ReconstructionScores) -> str:
    noisy = [f"{share:.2%} at {level}" for level, share in scores.accuracy_under_noise.items()]
    return (
        f"Under added noise: {', '.join(noisy)}\n"
        f"Posterior: mean σ {scores.std:.3f}, KL {scores.kl:.1f} nats, "
        f"{scores.collapsed_dimensions} of {scores.latent_size} dimensions collapsed"
    )
