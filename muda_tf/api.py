"""`adapt`, `train` and `sweep`: from arguments to a config, and through the pipeline."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from muda_tf.config.embedding_selection import load_embedding_config
from muda_tf.config.gin_adapter import (
    Config,
    FactoryName,
    create_method_binding,
    get_binding_name,
    load_config,
)
from muda_tf.config.imported_model_selection import (
    create_model_size_bindings,
    select_imported_model_config,
)
from muda_tf.config.registry import FACTORIES
from muda_tf.config.selection import ConfigSelection, select_config
from muda_tf.data.embeddings import is_embedding_file
from muda_tf.data.index import DatasetIndex, build_index
from muda_tf.data.loader import ImageLoader
from muda_tf.data.readers.class_lists import read_class_descriptions, read_class_names
from muda_tf.devices import join_cluster
from muda_tf.errors import UserError
from muda_tf.inference.input_files import store_labelled, store_unlabelled
from muda_tf.loading import PathLike
from muda_tf.networks.imported.base import ImportedModel
from muda_tf.networks.imported.formats import import_model
from muda_tf.networks.imported.network import validate_class_count
from muda_tf.paper import sweep as sweeps
from muda_tf.pipeline import PipelineResult, run_pipeline
from muda_tf.run import Run
from muda_tf.stages.export import promote_model, write_report_if_stale
from muda_tf.stages.sample import MAX_IMAGES_TO_TRAIN_ON, sample_index, select_limit
from muda_tf.storage.arguments import AdaptArguments
from muda_tf.storage.files import require_local_paths
from muda_tf.storage.run_directory import RunDirectory

_log = logging.getLogger(__name__)

Paths = PathLike | Sequence[PathLike] | None


def adapt(
    source: Any = None,
    target: Any = None,
    output_dir: PathLike | None = None,
    *,
    labels: Any = None,
    target_labels: Any = None,
    model: PathLike | keras.Model | None = None,
    class_names: PathLike | Sequence[str] | None = None,
    class_descriptions: PathLike | None = None,
    pixel_scale: str | None = None,
    channel_order: str | None = None,
    model_size: str | None = None,
    update: PathLike | None = None,
    method: str | None = None,
    seed: int | None = None,
    gin: str | Sequence[str] = (),
    export_dir: PathLike | None = None,
    export: bool = True,
    report: bool = True,
) -> Run:
    """Train a classifier for the target's images, evaluate it, and export it.

    The same call again resumes the run, or returns it if it has finished. Images and labels may
    also be arrays, DataFrames, data sets or precomputed embeddings: see docs/images.md.

    Args:
        source: Labelled images: class directories, a list or a CSV. Several pool.
        target: Unlabelled images: any tree, or a list. Several pool.
        output_dir: The run directory. By default, one under `runs/`.
        labels: Labels of a few target images, to learn from. See `Run.suggest`.
        target_labels: Labels of target images, for scoring only.
        model: A trained Keras classifier or its file, to adapt a copy of. It needs no `source`.
        class_names: The classes in output order, or a file with one on each line. Names that
            describe the images need neither a `source` nor a `model`.
        class_descriptions: A CSV with the columns class and description, for obscure names.
        pixel_scale: The range of pixels that `model` takes, such as "0-1".
        channel_order: The order of that model's channels, "rgb" or "bgr".
        model_size: "small" serves a MobileNetV3 that is distilled from the adapted ensemble.
        update: An earlier run, whose source, targets and labels this one builds on.
        method: An adaptation method other than MUDA.
        seed: By default, 0.
        gin: Settings to override, such as "STEPS=500".
        export_dir: TF Serving's base path. A model there is replaced only by a better one.
        export: Whether to write a SavedModel.
        report: Whether to write report.html.

    Returns:
        The finished run.

    Raises:
        UserError: If an argument or a file is invalid, or `output_dir` holds a different run.
    """
    require_local_paths(output_dir=output_dir, export_dir=export_dir)
    join_cluster()  # A worker must join its cluster before any other operation.
    names = None if class_names is None else read_class_names(class_names)
    source_paths, scoring_paths = (store_labelled(x, names or ()) for x in (source, target_labels))
    if len(scoring_paths) > 1:
        raise UserError(f"`target_labels` takes one location. Received: {scoring_paths}.")
    arguments = AdaptArguments(
        source=source_paths,
        target=store_unlabelled(target, source_paths),
        labels=store_labelled(labels, names or ()),
        target_labels=next(iter(scoring_paths), None),
        gin=[
            *([create_method_binding(method)] if method else []),
            *create_model_size_bindings(model_size),
            *_collect_bindings(gin, seed),
        ],
        model=model.name
        if isinstance(model, keras.Model)
        else next(iter(_to_absolute_paths(model)), None),
        class_names=names,
        class_descriptions=next(iter(_to_absolute_paths(class_descriptions)), None),
        pixel_scale=pixel_scale,
        channel_order=channel_order,
    )
    if update:
        arguments = arguments.merge_previous_run(RunDirectory(_expand_path(update)))
    directory = RunDirectory(_expand_path(output_dir)) if output_dir else None
    if any(map(is_embedding_file, [*arguments.source, *arguments.target])):
        config, base_path = load_embedding_config(arguments), _create_export_directory(export_dir)
        result = run_pipeline(config, directory, arguments=arguments)
        return _export_and_report(result, base_path, export, report)
    arguments = dataclasses.replace(
        arguments, labels_add_classes=_can_add_classes(arguments, directory)
    )
    arguments = arguments.with_output_directory(directory)
    imported = None
    if arguments.model:
        imported = import_model(model if isinstance(model, keras.Model) else arguments.model)
        arguments = _complete_class_names(arguments, imported, directory)
    index, loader = build_index(Path(), 0, **arguments.get_index_arguments()), ImageLoader()
    _log_index(index)
    if imported and not arguments.class_names:
        validate_class_count(imported, index.class_names, "the source")
    selection = _select_stored_config(directory, arguments) or _select_new_config(
        index, loader, arguments, imported
    )
    if ordered_names := selection.values.get("folders.class_names"):
        arguments = dataclasses.replace(arguments, class_names=ordered_names)
        index = build_index(Path(), 0, **arguments.get_index_arguments())
    values = selection.values | _get_index_settings(arguments)
    values["Recipe.task"] = FactoryName("folders")
    values |= {"own_network.model": imported} if imported else {}
    if arguments.class_descriptions:
        descriptions = read_class_descriptions(arguments.class_descriptions, index.class_names)
        values["Recipe.class_descriptions"] = tuple(descriptions.items())
    config = load_config(selection.config, arguments.gin, values)
    _warn_of_unused_bindings(config, arguments.gin)
    base_path = _create_export_directory(export_dir)
    result = run_pipeline(config, directory, index=index, loader=loader, arguments=arguments)
    return _export_and_report(result, base_path, export, report)


def train(
    config: PathLike,
    output_dir: PathLike | None = None,
    *,
    data_dir: PathLike = "data",
    seed: int | None = None,
    gin: str | Sequence[str] = (),
    export_dir: PathLike | None = None,
    export: bool = True,
    report: bool = True,
) -> Run:
    """Run a gin config. The other arguments, the result and the errors are those of `adapt`.

    Args:
        config: A .gin file, or the name of a packaged config.
        data_dir: The directory that holds the config's data sets.
    """
    require_local_paths(output_dir=output_dir, export_dir=export_dir)
    join_cluster()
    bindings = _collect_bindings(gin, seed)
    directory = RunDirectory(_expand_path(output_dir)) if output_dir else None
    loaded = load_config(_expand_path(config), bindings)
    _warn_of_unused_bindings(loaded, bindings)
    base_path = _create_export_directory(export_dir)
    return _export_and_report(
        run_pipeline(loaded, directory, _expand_path(data_dir)), base_path, export, report
    )


def sweep(
    configs: Sequence[str],
    output_dir: PathLike = "runs/sweep",
    *,
    methods: Sequence[str] | None = None,
    pairs: Sequence[str] | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    data_dir: PathLike = "data",
    gin: Sequence[str] = (),
    export: bool = False,
    report: bool = False,
) -> str:
    """Run each combination of config, method and seed. The other arguments are those of `train`.

    Args:
        configs: .gin files, or the names of packaged configs.
        output_dir: The parent of the run directories, results.md and results.csv.
        methods: By default, each config's own.
        pairs: The Office-31 pairs to run, as SOURCE:TARGET. By default, all six.
        seeds: One run is trained with each.

    Returns:
        The Markdown text of results.md, or "" on a worker that is not the chief.

    Raises:
        UserError: If an argument is invalid, or a run fails as in `train`.
    """
    require_local_paths(output_dir=output_dir)
    join_cluster()
    jobs, results = sweeps.plan_jobs(configs, methods, pairs, seeds, gin), {}
    for number, job in enumerate(jobs, 1):
        _log.info("Run %d of %d: %s", number, len(jobs), job.directory)
        config = load_config(job.config, [*gin, *job.bindings])
        directory = RunDirectory(_expand_path(output_dir) / job.directory)
        result = run_pipeline(
            config, directory, _expand_path(data_dir), save_models=export or report
        )
        run = _export_and_report(result, None, export, report)
        if run.is_chief:
            results[job] = run.metrics
        keras.backend.clear_session(free_memory=False)
    return sweeps.write_tables(results, _expand_path(output_dir)) if results else ""


def _export_and_report(
    result: PipelineResult, export_dir: Path | None, export: bool, report: bool
) -> Run:
    run = Run(result.directory, result.model, result.is_chief)
    if run.is_chief and export:
        run.promotion = promote_model(run, export_dir, result.task)
    if run.is_chief and report:
        write_report_if_stale(run)
    return run


def _create_export_directory(export_dir: PathLike | None) -> Path | None:
    """Create it before training, so that an unwritable path fails at once."""
    if not export_dir:
        return None
    _expand_path(export_dir).mkdir(parents=True, exist_ok=True)
    return _expand_path(export_dir)


def _warn_of_unused_bindings(config: Config, bindings: Sequence[str]) -> None:
    for name in sorted(set(map(get_binding_name, bindings)) - config.settings.keys()):
        _log.warning("Nothing in this run uses %s.", name)


def _complete_class_names(
    arguments: AdaptArguments, imported: ImportedModel, directory: RunDirectory | None
) -> AdaptArguments:
    """A resumed run keeps its order. With neither names nor a source, classes are numbered."""
    if arguments.class_names:
        validate_class_count(imported, arguments.class_names, "--class_names")
    elif arguments.source and directory and directory.has_started and directory.manifest["request"]:
        stored_names = AdaptArguments.read(directory).class_names
        return dataclasses.replace(arguments, class_names=stored_names)
    if arguments.class_names or arguments.source:
        return arguments
    return dataclasses.replace(arguments, class_names=list(map(str, range(imported.num_classes))))


def _can_add_classes(arguments: AdaptArguments, directory: RunDirectory | None) -> bool:
    """An imported model's outputs are fixed, and a run reads its labels as it first did."""
    if directory and directory.has_started and directory.manifest["request"]:
        return AdaptArguments.read(directory).labels_add_classes
    return not arguments.model


def _select_new_config(
    index: DatasetIndex,
    loader: ImageLoader,
    arguments: AdaptArguments,
    imported: ImportedModel | None,
) -> ConfigSelection:
    sample = sample_index(index, MAX_IMAGES_TO_TRAIN_ON)
    if imported:
        selection = select_imported_model_config(imported, sample, loader, arguments)
    else:
        selection = select_config(sample, loader, arguments.gin)
    is_frozen = "BACKBONE" in selection.values or selection.config == "base/own_model_large"
    limit = select_limit(index, is_frozen)
    return ConfigSelection(selection.config, selection.values | limit)


def _select_stored_config(
    directory: RunDirectory | None, arguments: AdaptArguments
) -> ConfigSelection | None:
    """A run keeps the recipe that it began with, whatever a later release would choose."""
    if not (
        directory
        and directory.has_started
        and directory.manifest["request"]
        and directory.has_config
    ):
        return None
    dropped = set(map(get_binding_name, AdaptArguments.read(directory).gin)) - set(
        map(get_binding_name, arguments.gin)
    )
    same_model = arguments.has_same_model(AdaptArguments.read(directory))
    return (
        ConfigSelection(str(directory.config_file), {})
        if same_model and not dropped - {"STEPS"}
        else None
    )


def _get_index_settings(arguments: AdaptArguments) -> dict[str, Any]:
    settings = {name: setting for setting, name in FACTORIES["folders"].renamed.items()}
    return {f"folders.{settings.get(n, n)}": v for n, v in arguments.get_index_arguments().items()}


def _log_index(index: DatasetIndex) -> None:
    names = index.class_names
    if count := len(index.source.inputs):
        _log.info("Source: %d images in %d classes, beginning %s.", count, len(names), names[:5])
    _log.info("Target: %d images.", len(index.target))
    target_train, target_validation = (
        len(d.inputs) if d else 0 for d in (index.target_train, index.target_validation)
    )
    if target_train or target_validation:
        _log.info(
            "Labels: %d for training, and %d held out to measure accuracy.",
            target_train,
            target_validation,
        )


def _collect_bindings(gin: str | Sequence[str], seed: int | None) -> list[str]:
    return [
        *([gin] if isinstance(gin, str) else gin),
        *([] if seed is None else [f"SEED = {seed}"]),
    ]


def _expand_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def _to_absolute_paths(paths: Paths) -> list[str]:
    sequence = [paths] if isinstance(paths, str | os.PathLike) else [] if paths is None else paths
    for path in sequence:
        if not isinstance(path, str | os.PathLike):
            raise UserError(
                f"Expected the path of a directory or a list, not {type(path).__name__}."
            )
    return [os.path.abspath(os.path.expanduser(path)) for path in sequence]
