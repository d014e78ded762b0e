import calm_jax
from calm_jax._util.types import JsonObject
from calm_jax.cli import options
from calm_jax.cli.flags import with_flags
from calm_jax.cli.output import columns, report
from calm_jax.settings.experiments import Learning


def _line(name: str, seed: str, run: JsonObject) -> list[str]:
    if run.get("status") == "diverged":
        return [name, seed, "diverged", "", "", "", ""]
    cost = [name, seed, f"{run['train_flops']:.2e}", f"{run['seconds']:,.0f}"]
    if "brier" not in run:
        return [*cost, "", "", ""]
    error, composite = run["brier_stderr"][0], run["brier_lm"]
    first = f"{run['brier'][0]:.2f}" + ("" if error is None else f" ± {error:.2f}")
    second = "none" if run["brier"][1] is None else f"{run['brier'][1]:.2f}"
    return [*cost, first, second, "none" if composite is None else f"{composite:.3f}"]


@with_flags
def command(settings: Learning, as_json: options.Json = False) -> None:
    """Train CALM and a token model at equal FLOPs, and plot their scores against FLOPs and time."""
    result = calm_jax.compare_learning(**settings.keywords())
    lines = [
        ["Model", "Seed", "Training FLOPs", "Seconds", "Brier-1, %", "Brier-2, %", "BrierLM"],
        *(_line(run["labels"]["model"], run["labels"]["seed"], run) for run in result.runs),
        _line("autoencoder", "", result.autoencoder),
    ]
    report(result, f"{columns(lines)}\nPlot: {result.plot}", as_json)
