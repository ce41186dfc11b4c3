"""The estimators, on synthetic features and without TensorFlow."""

import dataclasses

import numpy as np
import pytest
from scipy.stats import dirichlet, dirichlet_multinomial
from sklearn.linear_model import Ridge
from sklearn.metrics import cohen_kappa_score

from muda_tf.data.task import UNKNOWN, LabelledDomain
from muda_tf.estimators.accuracy import AccuracyEstimator
from muda_tf.estimators.base import load_estimators, save_estimators
from muda_tf.estimators.feature_alignment import FeatureAligner
from muda_tf.estimators.label_issues import LabelIssueDetector
from muda_tf.estimators.linear_probe import LinearProbe
from muda_tf.estimators.members import (
    compute_kappa,
    fit_source_member,
    fit_text_member,
    measure_relevance,
)
from muda_tf.estimators.neighbours import normalize_rows
from muda_tf.estimators.novelty import NoveltyFilter
from muda_tf.estimators.ood_detection import OODDetector
from muda_tf.estimators.open_set import OpenSetLabeller
from muda_tf.estimators.ridge import fit_ridge
from muda_tf.estimators.sample_selection import select_samples
from muda_tf.estimators.target_labels import update_prior
from muda_tf.estimators.teacher import UNLABELLED, TeacherEnsemble
from muda_tf.estimators.verdict import compute_verdict
from muda_tf.evaluation.target_sample import TargetSample

DIMENSION = 96


class Scenario:
    """Two backbones' features of two domains. The text embeddings are the second's class centres.

    Target labels from `num_classes` on are classes that the source lacks.
    """

    def __init__(
        self, labels, num_classes=5, noise=1.5, shift=0.7, target_order=None, source_size=30
    ):
        rng, self.labels, self.num_classes = (
            np.random.default_rng(0),
            np.asarray(labels),
            num_classes,
        )
        source_labels = np.arange(source_size * num_classes) % num_classes
        rendered = self.labels if target_order is None else np.array(target_order)[self.labels]
        self.sources, self.targets = [], []
        for _ in range(2):
            centres = rng.normal(size=(num_classes + 3, DIMENSION))
            source, target = (
                centres[y] + noise * rng.normal(size=(len(y), DIMENSION))
                for y in (source_labels, rendered)
            )
            self.sources.append(LabelledDomain(normalize_rows(source).astype("f4"), source_labels))
            self.targets.append(
                normalize_rows(target + shift * rng.normal(size=DIMENSION)).astype("f4")
            )
        self.texts = centres[:num_classes].astype("f4")

    def fit(self, texts=None, given=None):
        texts, ensemble = self.texts if texts is None else texts, TeacherEnsemble()
        self.given = np.full(len(self.labels), UNLABELLED) if given is None else given
        pairs = zip(self.sources, self.targets, strict=True)
        self.members = [fit_source_member(*pair, self.num_classes, 10.0) for pair in pairs]
        self.text = fit_text_member(self.sources[1], self.targets[1], texts)
        self.graph = ensemble.build_graph(self.targets, self.num_classes)
        self.teacher = ensemble.fit(self.members, self.text, self.graph, self.given)
        self.predictions = self.teacher.probabilities_.argmax(axis=1)
        self.accuracy = np.mean(self.predictions == self.labels)
        return self

    def fit_open_set(self):
        inputs = self.sources[1], self.targets[1], self.texts, [*self.members, self.text]
        return OpenSetLabeller().fit(*inputs, self.teacher, self.graph, self.given)

    def fit_accuracy(self):
        relevance = measure_relevance(self.sources[1], self.targets[1], self.texts)
        return AccuracyEstimator().fit(self.members, self.text, self.teacher, relevance)

    def compute_verdict(self):
        unknown_fraction, size = self.fit_open_set().is_unknown_.mean(), len(self.labels)
        estimate = self.fit_accuracy().estimate(self.num_classes, size, 1.0, unknown_fraction)
        return compute_verdict(estimate, self.num_classes, size)


BALANCED = np.arange(200) % 5


@pytest.mark.parametrize("shape", [(12, 30), (40, 6)])
def test_ridge_matches_scikit_learn_with_each_row_left_out(shape):
    rng = np.random.default_rng(0)
    x, y, weights = (
        rng.normal(size=shape),
        rng.normal(size=(shape[0], 2)),
        rng.uniform(0.5, 2, shape[0]),
    )
    fit, reference = fit_ridge(x, y, weights, 3.0), Ridge(3.0, fit_intercept=False)
    np.testing.assert_allclose(fit.kernel, reference.fit(x, y, weights).coef_.T, atol=1e-5)
    for index in range(shape[0]):
        reference.fit(*(np.delete(array, index, axis=0) for array in (x, y, weights)))
        np.testing.assert_allclose(fit.held_out[index], reference.predict(x[[index]])[0], atol=1e-4)


def test_kappa_matches_scikit_learn():
    first, second = np.random.default_rng(0).integers(0, 4, (2, 100))
    second[:40] = first[:40]
    assert compute_kappa(first, second) == pytest.approx(cohen_kappa_score(first, second))


def test_every_estimator_returns_a_fitted_copy_whose_state_round_trips(tmp_path):
    scenario = Scenario(BALANCED).fit()
    source, target = scenario.sources[0], scenario.targets[0]
    probe = LinearProbe()
    fitted = {
        "probe": probe.fit(source, 5),
        "aligner": FeatureAligner().fit(source, target, probe),
        "detector": OODDetector().fit(source, target[:0]),
        "issues": LabelIssueDetector().fit(source, 5),
        "teacher": scenario.teacher,
        "open_set": scenario.fit_open_set(),
        "accuracy": scenario.fit_accuracy(),
    }
    assert not hasattr(probe, "kernel_")
    save_estimators(fitted, tmp_path / "state.npz")
    loaded = load_estimators(
        {name: type(e)() for name, e in fitted.items()}, tmp_path / "state.npz"
    )
    for name, estimator in fitted.items():
        for field in dataclasses.fields(estimator):
            assert field.init != field.name.endswith("_")
            np.testing.assert_array_equal(
                *(getattr(e, field.name) for e in (estimator, loaded[name]))
            )


def test_teacher_beats_every_member_under_covariate_shift():
    scenario = Scenario(BALANCED, noise=3.5, shift=2.5).fit()
    members = [*scenario.members, scenario.text]
    assert scenario.accuracy > 0.05 + max(np.mean(m.logits.argmax(1) == BALANCED) for m in members)


@pytest.mark.parametrize("labels", [np.zeros(100, int), np.r_[np.full(85, 2), np.arange(15) % 5]])
def test_teacher_keeps_a_dominant_class_whole(labels):
    scenario = Scenario(labels).fit()
    assert scenario.teacher.dominance_ > 0.8 and scenario.accuracy > 0.95


@pytest.mark.parametrize("counts", [(100, 56, 32, 18, 10), (70, 70, 70, 0, 0)])
def test_teacher_recovers_an_imbalanced_prior(counts):
    scenario = Scenario(np.repeat(np.arange(5), counts), noise=2.5, shift=1.0).fit()
    np.testing.assert_allclose(np.bincount(scenario.predictions, minlength=5), counts, atol=3)


def test_labels_of_rare_classes_do_not_split_a_dominant_class():
    labels = np.r_[np.arange(15) % 5, np.full(85, 2)]
    scenario = Scenario(labels).fit(given=np.where(np.arange(100) < 10, labels, UNLABELLED))
    assert scenario.accuracy > 0.97 and scenario.teacher.dominance_ == 1


def test_updated_prior_matches_the_dirichlet_multinomial_mixture():
    prior, labels = np.full(3, 1 / 3), np.repeat([0, 1, 2], [14, 5, 1])
    counts, parameters = np.bincount(labels), [np.full(3, s) for s in (0.3, 1, 3, 10, 30, 100)]
    likelihoods = [dirichlet_multinomial.pmf(counts, alpha, 20) for alpha in parameters]
    means = [dirichlet.mean(alpha + counts) for alpha in parameters]
    np.testing.assert_allclose(update_prior(prior, labels), np.average(means, 0, likelihoods))


def test_prior_yields_only_to_labels_that_contradict_it():
    uniform = np.full(5, 0.2)
    assert update_prior(uniform, np.repeat(np.arange(5), [7, 4, 5, 3, 6])).max() < 0.23
    assert update_prior(uniform, np.repeat(np.arange(5), [21, 1, 1, 1, 1])).max() > 0.7


@pytest.mark.parametrize("labels", [BALANCED, np.r_[np.full(170, 2), np.arange(30) % 5]])
def test_open_set_labeller_flags_almost_nothing_without_an_unknown_class(labels):
    assert Scenario(labels, noise=2.5).fit().fit_open_set().is_unknown_.mean() <= 0.01


@pytest.mark.parametrize("size", [1, 2, 3])
def test_teacher_labels_a_target_of_very_few_images(size):
    assert Scenario(np.arange(size), noise=0.5, shift=0.2).fit().accuracy == 1


def test_text_member_has_no_weight_for_wrong_names():
    scenario = Scenario(BALANCED)
    assert scenario.fit().text.weights.min() > 0.9
    assert scenario.fit(np.roll(scenario.texts, 1, axis=0)).text.weights.max() == 0
    swapped = scenario.fit(scenario.texts[[1, 0, 2, 3, 4]])
    assert swapped.text.weights[:2].max() == 0 < swapped.text.weights[2:].min()
    assert swapped.accuracy > 0.97


def test_labels_overrule_a_misleading_source():
    scenario = Scenario(BALANCED, target_order=[1, 2, 3, 4, 0])
    assert scenario.fit().accuracy < 0.05
    scenario.fit(given=np.where(np.arange(200) < 20, BALANCED, UNLABELLED))
    assert scenario.accuracy > 0.95 and scenario.teacher.source_weight_ < 0.2


def test_open_set_labeller_flags_a_missing_class_and_obeys_labels():
    labels, given = np.arange(240) % 6, np.full(240, UNLABELLED)
    given[[0, 5]] = UNKNOWN, 1
    is_unknown = Scenario(labels, noise=1.0).fit(given=given).fit_open_set().is_unknown_
    assert is_unknown[labels == 5].mean() > 0.8 and is_unknown[labels < 5].mean() < 0.03
    assert is_unknown[0] and not is_unknown[5]


def test_label_issue_detector_finds_planted_errors_and_their_classes():
    source = Scenario(BALANCED).sources[0]
    wrong, labels = np.arange(0, 150, 14), source.labels.copy()
    labels[wrong] = (labels[wrong] + 2) % 5
    issues = LabelIssueDetector().fit(LabelledDomain(source.inputs, labels), 5)
    assert sorted(issues.indices_) == list(wrong)
    assert (issues.suggested_labels_ == source.labels[issues.indices_]).all()


def test_ood_detector_generalises_and_holds_one_vector_for_each_class():
    labels = np.arange(480) % 6
    target = Scenario(labels, noise=1.0).targets[0]
    train, test = LabelledDomain(target, labels).select(np.arange(240)), target[240:]
    detector = OODDetector().fit(train.select(train.labels < 5), train.inputs[train.labels == 5])
    is_flagged = detector.score(test) > detector.threshold_
    assert is_flagged[labels[240:] == 5].mean() > 0.9 > 0.04 > is_flagged[labels[240:] < 5].mean()
    unrelated = np.random.default_rng(1).normal(size=(50, DIMENSION))
    assert (detector.score(unrelated) > detector.threshold_).all()
    assert detector.reference_embeddings_.shape == (5, DIMENSION)
    assert (normalize_rows(detector.reference_embeddings_) @ train.inputs.T).max() < 0.9


def test_novelty_filter_flags_only_unrelated_images():
    labels = np.r_[BALANCED, np.full(20, 7)]
    scenario = Scenario(labels, noise=0.5, shift=0.2)
    assert (
        NoveltyFilter().find_unknown(scenario.sources[0], scenario.targets[0]) == (labels == 7)
    ).all()


@pytest.mark.parametrize(("labels", "balance"), [(BALANCED, 1), (np.zeros(100, int), 0)])
def test_aligner_removes_the_shift_and_keeps_the_prior(labels, balance):
    scenario = Scenario(labels, shift=1.0)
    source, target = scenario.sources[0], scenario.targets[0]
    aligner = FeatureAligner().fit(source, target, LinearProbe())
    probe = LinearProbe().fit(source.map_inputs(aligner.transform_source), 5)
    assert aligner.class_balance_ == balance
    assert (
        np.mean(probe.predict_logits(aligner.transform_target(target)).argmax(1) == labels) > 0.95
    )


def test_verdict_is_good_for_300_easy_classes():
    scenario = Scenario(np.arange(1200) % 300, 300, noise=0.8, shift=0.3, source_size=4).fit()
    assert scenario.accuracy > 0.97 and scenario.compute_verdict()["status"] == "good"


@pytest.mark.parametrize("labels", [np.full(60, 6), 5 + np.arange(90) % 3])
def test_verdict_is_bad_for_unrelated_images(labels):
    assert Scenario(labels, noise=1.0).fit().compute_verdict()["status"] == "bad"


@pytest.mark.parametrize("seed", range(1, 6))
def test_unrelated_images_are_never_good_with_arbitrary_names(seed):
    scenario = Scenario(np.full(60, 6), noise=1.0)
    arbitrary = np.random.default_rng(seed).normal(size=scenario.texts.shape)
    verdict = scenario.fit(arbitrary).compute_verdict()
    assert verdict["status"] != "good"
    assert verdict["status"] == "bad" or not verdict["has_evidence"]


def test_estimate_does_not_exceed_the_source_accuracy():
    scenario = Scenario(BALANCED, noise=0.5)
    labels = scenario.sources[0].labels.copy()
    labels[:60] = np.random.default_rng(0).integers(0, 5, 60)
    scenario.sources = [LabelledDomain(source.inputs, labels) for source in scenario.sources]
    assert (
        scenario.fit().compute_verdict()["accuracy"] <= np.mean(labels == np.arange(150) % 5) + 0.02
    )


@pytest.fixture
def sample():
    labels = np.r_[np.arange(196) % 4, np.full(4, 4)]
    names, flags = np.arange(200).astype(str), np.zeros(200, bool)
    return TargetSample(
        names, names, flags, Scenario(labels).targets[0], np.eye(5)[labels], np.zeros(200), flags
    )


def test_suggestions_cover_a_rare_class(sample):
    assert {row.guess for row in select_samples(sample, list("abcde"), 6, 0.5)} == set("abcde")


@pytest.mark.parametrize(("accuracy", "expected"), [(0.5, 0), (0.9, 15)])
def test_suggestions_measure_only_a_model_that_may_be_good(sample, accuracy, expected):
    rows = select_samples(sample, list("abcde"), 30, accuracy)
    assert len({row.path for row in rows}) == 30
    assert sum(row.purpose == "measure" for row in rows) == expected


def test_suggestions_search_for_one_class(sample):
    assert [row.guess for row in select_samples(sample, list("abcde"), 8, 0.9, 1)] == ["b"] * 8
