# mypy: warn-unused-ignores
"""`make lint` fails if mypy stops catching one of these mistakes. Nothing here runs."""

from calm_jax import Loaded, draw_bank, generate, train_model


def misspelt(loaded: Loaded) -> None:
    generate(loaded.model, loaded.tokenizer, "a", temprature=0.5)  # type: ignore[call-arg]
    generation = generate(loaded.model, loaded.tokenizer, "a", temperature=0.5)
    print(generation.outputs[0].text)
    print(generation.output)  # type: ignore[attr-defined]
    print(generation.outputs[0].txt)  # type: ignore[attr-defined]

    train_model("tiny-calm", "data", "run", step=2)  # type: ignore[call-arg]
    trained = train_model("tiny-calm", "data", "run", steps=2)
    print(trained.loss)
    print(trained.los)  # type: ignore[attr-defined]

    draw_bank("run", "addition", attempts=2, out="bank.jsonl", topp=0.9)  # type: ignore[call-arg]
    bank = draw_bank("run", "addition", attempts=2, out="bank.jsonl", top_p=0.9)
    print(bank.rows)
    print(bank.row)  # type: ignore[attr-defined]
