"""A run's metrics as text, for the terminal and the report."""

from typing import Any

from muda_tf.evaluation.metrics import compute_wilson_interval

_MODELS = {"source_only": "Source only", "earlier": "Earlier step", "adapted": "Adapted"}
# Each row's title, and the format of its values or the key of their count.
_METRICS = {
    "target_accuracy": ("Target accuracy", "target_images"),
    "target_mean_class_accuracy": ("Target mean recall", "{:.1%}"),
    "source_accuracy": ("Held-out source accuracy", "source_images"),
    "confidence": ("Mean confidence", "{:.1%}"),
    "uncertainty": ("Target uncertainty", "{:.3f}"),
    "information": ("Information score", "{:.2f}"),
    "effective_classes": ("Effective classes predicted", "{:.1f}"),
    "changed_share": ("Predictions changed", "{:.1%}"),
}


def format_proportion(fraction: float, count: int | None) -> str:
    """As in `96.4% (27 of 28; 82-99%)`, with the 95% interval."""
    if not count:
        return f"{fraction:.1%}"
    correct_count = round(fraction * count)
    low, high = compute_wilson_interval(correct_count, count)
    digits = 1 if high - low < 0.05 else 0
    return f"{fraction:.1%} ({correct_count} of {count}; {100 * low:.{digits}f}-{high:.{digits}%})"


def build_comparison_rows(metrics: dict[str, Any]) -> list[list[str]]:
    """Return the table of the models' metrics, header first, without those that are null."""

    def format_cell(model: dict[str, Any], key: str, style: str) -> str:
        return (
            format_proportion(model[key], model[style])
            if style in model
            else style.format(model[key])
        )

    models = [model for model in _MODELS if model in metrics]
    rows = [["", *(_MODELS[model] for model in models)]]
    for key, (title, style) in _METRICS.items():
        if metrics["adapted"][key] is not None:
            rows.append([title, *(format_cell(metrics[model], key, style) for model in models)])
    return rows


def format_verdict_headline(metrics: dict[str, Any]) -> str:
    verdict = metrics["verdict"]
    if not verdict["has_evidence"]:
        return f"Verdict: {verdict['status']}."
    estimate = "{accuracy:.0%}, likely from {low:.0%} to {high:.0%}".format(**verdict)
    return f"Verdict: {verdict['status']}. Estimated target accuracy {estimate}."


def format_verdict_sentences(metrics: dict[str, Any]) -> list[str]:
    """Return the sentences after the headline: the explanation, any warnings, and the advice."""
    verdict, shipped = metrics["verdict"], metrics["shipped"]
    sentences = [verdict["why"]]
    if measured := verdict["measured"]:
        fraction = format_proportion(measured["correct"] / measured["images"], measured["images"])
        sentences.append(f"Those labels alone give {fraction}.")
    model = {
        "earlier": f"the model of step {shipped['step']}",
        "source_only": "the source-only model",
    }
    if shipped["model"] in model or shipped["collapsed"]:
        name = model.get(shipped["model"], "the adapted model")
        sentences.append(f"The served model is {name}. {shipped['why']}")
    if (metrics["unknown_share"] or 0) >= 0.005:
        sentences.append(
            f"{metrics['unknown_share']:.0%} of the target resembles none of the classes."
        )
    if count := metrics["left_out_of_scores"]:
        sentences.append(
            f"Scores leave out {count} images that were trained on, or are of no class."
        )
    return [*sentences, f"Next: {verdict['advice']}"]
