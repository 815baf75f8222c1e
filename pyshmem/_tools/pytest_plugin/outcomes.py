"""Makes one report of the reports that the PEs have for a phase of a test."""

import copy
import enum
from typing import Any, NamedTuple

import pytest

from pyshmem._base.errors import Error, PeerError


class Kind(enum.IntEnum):
    """The PE with the lowest kind gives the report."""

    OWN_ERROR = 0
    JOB_ERROR = 1  # such as a MismatchError, which all PEs raise
    SKIPPED = 2  # or failed as expected
    CONSEQUENCE = 3  # of what another PE did; or a strict xfail that passed, and may fail on another PE
    PASSED = 4


class Outcome(NamedTuple):
    """What one PE tells the others, in plain values."""

    kind: int = int(Kind.PASSED)
    summary: str = ""
    longrepr: Any = None
    wasxfail: str | None = None
    sections: tuple[tuple[str, str], ...] = ()
    job_error: str | None = None  # why the job has failed, if it has
    saw_job_error: bool = False


def outcome_of(
    config: pytest.Config, report: pytest.TestReport, error: BaseException | None, job_had_failed: bool
) -> Outcome:
    sections = tuple(report.sections)
    if report.passed:
        return Outcome(sections=sections)
    roots = _roots(error) if error else []
    if report.skipped:
        kind = Kind.SKIPPED
    elif all(isinstance(root, Error if job_had_failed else PeerError) for root in roots):
        kind = Kind.CONSEQUENCE
    else:
        kind = Kind.JOB_ERROR if all(isinstance(root, Error) for root in roots) else Kind.OWN_ERROR
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash and kind == Kind.OWN_ERROR and isinstance(error, Error):  # Cleaning up met the failed job.
        crash.message = pytest.ExceptionInfo.from_exception(roots[0]).exconly(tryshort=True)
    longrepr = config.hook.pytest_report_to_serializable(config=config, report=report)["longrepr"]
    return Outcome(int(kind), _summary(report), longrepr, getattr(report, "wasxfail", None), sections)


def _roots(error: BaseException) -> list[BaseException]:
    """The exceptions that came first. Cleaning up after one often raises another."""
    if isinstance(error, BaseExceptionGroup):
        return [root for each in error.exceptions for root in _roots(each)]
    seen = [error]
    while (earlier := error.__cause__ or error.__context__) and earlier not in seen:
        seen.append(error := earlier)
    return [error]


def _summary(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longrepr).partition("\n")[0]


def merge(config: pytest.Config, report: pytest.TestReport, outcomes: list[Outcome]) -> None:
    """Rewrites this PE's report, so that it is the same on all PEs."""
    pe, chosen = min(enumerate(outcomes), key=lambda pair: pair[1].kind)
    if chosen.kind == Kind.PASSED:
        errors = [outcome.job_error for outcome in outcomes if outcome.job_error]
        if errors and not any(outcome.saw_job_error for outcome in outcomes):
            report.outcome, report.longrepr = "failed", f"The job failed: {errors[0]}"
            vars(report).pop("wasxfail", None)
        return

    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    data["longrepr"] = copy.deepcopy(chosen.longrepr)
    report.longrepr = config.hook.pytest_report_from_serializable(config=config, data=data).longrepr
    report.outcome = "skipped" if chosen.kind == Kind.SKIPPED else "failed"
    vars(report).pop("wasxfail", None)
    if chosen.wasxfail is not None:
        report.wasxfail = chosen.wasxfail
    if any(outcome.summary != chosen.summary for outcome in outcomes):
        _name_pe(report, pe)
    if report.failed:
        lines = (f"PE {pe}: {outcome.summary or 'passed'}" for pe, outcome in enumerate(outcomes))
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section("on each PE", "\n".join(lines))
        report.sections = [
            (f"{title} on PE {pe}", text)
            for pe, outcome in enumerate(outcomes)
            for title, text in outcome.sections
        ]


def _name_pe(report: pytest.TestReport, pe: int) -> None:
    if isinstance(report.longrepr, tuple):
        path, line, reason = report.longrepr
        report.longrepr = path, line, f"Skipped: PE {pe}: {reason.removeprefix('Skipped: ')}"
    elif crash := getattr(report.longrepr, "reprcrash", None):
        crash.message = f"PE {pe}: {crash.message}"
    else:
        report.longrepr = f"PE {pe}: {report.longrepr}"
