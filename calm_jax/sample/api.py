from calm_jax._util.progress import warn
from calm_jax.answers.banks.writer import begun_in
from calm_jax.sample.bank import BankJob, DrawnBank
from calm_jax.settings.banks import Drawing
from calm_jax.settings.base import called_with


@called_with(Drawing)
def draw_bank(settings: Drawing) -> DrawnBank:
    """Draws repeated attempts at a task's questions into a bank, as `calm sample` does.

    A bank that exists is completed, if it was begun with the same settings.

    Example:
        ```python
        calm_jax.draw_bank("runs/calm", "addition", attempts=8, out="bank.jsonl", temperature=0.5)
        ```
    """
    job = BankJob.open(settings)
    drawn = _from_server(job) if settings.is_served else _from_model(job)
    if drawn.truncated:
        has_budget = job.chat and not settings.is_served
        warn(
            f"{drawn.truncated:,} of {drawn.rows:,} attempts ({drawn.truncated / drawn.rows:.0%}) "
            "were CUT OFF, and count as wrong. Raise `max_new_tokens`"
            + (", or give a `thinking_budget`." if has_budget else ".")
        )
    return drawn


def _from_model(job: BankJob) -> DrawnBank:
    from calm_jax.sample.engine import fill_from_model  # only this needs JAX

    return fill_from_model(job)


def _from_server(job: BankJob) -> DrawnBank:
    from calm_jax.sample.served import fill_from_server  # only this needs the OpenAI client
    from calm_jax.sample.server import NoSuchRoute

    try:
        return fill_from_server(job)
    except NoSuchRoute:
        if job.chat or begun_in(job.out):
            raise
    warn("The server does not continue plain text, so each prompt is put to it with `chat`.")
    return fill_from_server(BankJob.open(job.settings, as_chat=True))
