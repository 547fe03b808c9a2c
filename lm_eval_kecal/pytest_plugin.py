"""The pytest plugin. Every pytest run imports this file, so the rest waits for the fixture."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from lm_eval_kecal.testing.evaluating import Evaluator
    from lm_eval_kecal.testing.fixture import Kecal

_RECORDS = "kecal_records"

pytest.register_assert_rewrite("lm_eval_kecal.testing.contract")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kecal", "accuracy and calibration gates")
    group.addoption("--kecal-update", action="store_true", help="write the baselines")
    group.addoption(
        "--kecal-report",
        metavar="FILE",
        help="write the evaluations' report: .html, .md, .json, .csv, .png, .svg or .pdf",
    )
    group.addoption(
        "--kecal-summary", metavar="FILE", help="write the checks as Markdown, for a pull request"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "kecal(tolerance=, limits=, **arguments): rules for kecal.check, and defaults for "
        "kecal.evaluate. Every test that uses the fixture has this marker.",
    )
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Gatherer(config))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if "kecal" in getattr(item, "fixturenames", ()):
            item.add_marker("kecal")


@pytest.fixture(scope="session")
def _kecal_evaluator(
    pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory
) -> Evaluator:
    from lm_eval_kecal.testing.evaluating import Evaluator

    folder = tmp_path_factory.getbasetemp()
    # The folders of xdist's workers lie in that of the whole run, where they can share.
    return Evaluator((folder.parent if hasattr(pytestconfig, "workerinput") else folder) / "kecal")


@pytest.fixture
def kecal(request: pytest.FixtureRequest, _kecal_evaluator: Evaluator) -> Kecal:
    """`kecal.evaluate(tasks=...)` runs the harness, and `kecal.check(results)` is the gate."""
    from lm_eval_kecal.testing.fixture import Kecal

    return Kecal(request.node, _kecal_evaluator, vars(request.node).setdefault(_RECORDS, []))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if (records := vars(item).get(_RECORDS)) is None:
        return
    if report.failed and all(record.get("passed", True) for record in records):
        from lm_eval_kecal.testing.summary import failure_outside_a_check

        records.append(failure_outside_a_check(item.nodeid))
    # xdist sends a report's attributes on to the controller.
    setattr(report, _RECORDS, records[:])
    records.clear()


class _Gatherer:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.records: list[dict[str, Any]] = []
        self.lines: list[str] = []
        report, summary = config.option.kecal_report, config.option.kecal_summary
        if report or summary:
            from lm_eval_kecal.testing.summary import check_names

            check_names(report, summary)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.records += getattr(report, _RECORDS, ())

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        options = self.config.option
        if self.records or options.kecal_report or options.kecal_summary:
            from lm_eval_kecal.testing.summary import summarise

            self.lines = summarise(self.records, session)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.lines:
            terminalreporter.section("kecal")
            for line in self.lines:
                terminalreporter.write_line(line)
