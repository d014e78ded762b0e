from typing import TYPE_CHECKING

import calm_jax
from calm_jax.cli import options
from calm_jax.cli.output import columns, report

if TYPE_CHECKING:
    from calm_jax.kernels.trust import Check


def command(as_json: options.Json = False) -> None:
    """Show the devices and the versions, and try each kernel that would be used."""
    result = calm_jax.check_device()
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    lines = [
        f"Devices      {result.devices} × {result.device}, computing in {result.dtype}",
        f"CPU kernels  {result.cpu_kernels or f'not in use, since {result.why_no_cpu_kernels}'}",
        f"Versions     {versions}",
        "",
        describe_checks(result.checks),
    ]
    report(result, "\n".join(lines), as_json)


def describe_checks(checks: "list[Check]") -> str:
    lines = [["Kernel", "Case", "Form", "Error", "Against XLA", "Verdict"]]
    for check in checks:
        error = "" if check.error is None else f"{check.error:.0e}"
        speedup = "" if check.speedup is None else f"{check.speedup:.2f}×"
        remedy = "SET CALM_CPU_KERNELS=off" if check.implementation == "cpu" else "NOT USED"
        verdict = f"{remedy}: it {check.fault}" if check.fault else "agrees with the reference"
        lines.append([check.name, check.case, check.implementation, error, speedup, verdict])
    return columns(lines)
