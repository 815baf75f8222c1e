"""`pyshmem doctor --job`: every process that the launcher has started is a PE, and tests the job's links.

The PEs pool their records through the bootstrap, which goes on working when pyshmem's transport does not.
"""

import contextlib
import faulthandler
import json
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from pyshmem._base import launcher
from pyshmem._base.types import TransportOrAuto
from pyshmem._tools.doctor import report
from pyshmem._tools.doctor.job import findings
from pyshmem._tools.doctor.job.records import Progress, describe_error

# Time that a step has beyond its own deadlines, and that PE 0 then has to report before the others end.
_SLACK_SECONDS, _REPORT_SECONDS = 20.0, 5.0
_MAX_SECONDS = 1e6


def main(transport: TransportOrAuto | None, timeout: float, output: Path, *, as_json: bool) -> int:
    progress = _WatchedProgress(timeout, output, as_json)
    if progress.me == 0 and not as_json:
        print(report.printable(f"Testing the job. The report goes to {output} too."), end="\n\n", flush=True)
    try:
        with progress.stage(findings.START):
            from pyshmem._tools.doctor.job import stages  # This loads the core, which may be what is broken.

            bootstrap = stages.connect(progress, timeout)
        stages.run(bootstrap, progress, transport, timeout)
    except Exception as error:
        progress.fail(describe_error(error))
        if progress.me:  # PE 0 cannot learn of this.
            print(
                report.printable(f"pyshmem doctor: PE {progress.me}: {describe_error(error)}"),
                file=sys.stderr,
            )
        progress.conclude()
        return 1
    passed = progress.conclude()
    bootstrap.barrier()  # A launcher ends PE 0 as soon as another PE exits with a failure.
    progress.stop_watching()
    return 0 if passed else 1


class _WatchedProgress(Progress):
    """Keeps the report's file current, and ends a PE that is stuck where the library sets no deadline."""

    def __init__(self, timeout: float, output: Path, as_json: bool) -> None:
        super().__init__(int(launcher.rank() or 0))
        self._seconds = min(2 * timeout + _SLACK_SECONDS, _MAX_SECONDS)
        self._output, self._as_json = output, as_json
        self._timer: threading.Timer | None = None

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        with super().stage(name):
            self._save()
            yield

    def fail(self, error: str, *, secondhand: bool = False) -> None:
        super().fail(error, secondhand=secondhand)
        self._save()

    def step(self, activity: str) -> None:
        super().step(activity)
        self.stop_watching()
        seconds = self._seconds + (_REPORT_SECONDS if self.me else 0)
        self._timer = threading.Timer(seconds, self._give_up)
        self._timer.daemon = True
        self._timer.start()
        # The timer needs the GIL, which a call that is stuck in a driver may hold.
        faulthandler.dump_traceback_later(seconds + _REPORT_SECONDS, exit=True, file=2)

    def stop_watching(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        if self._timer:
            self._timer.cancel()

    def conclude(self, interruption: str = "") -> bool:
        """Returns whether all has passed. PE 0 writes the file and prints the report."""
        sections = findings.sections(self, interruption)
        if self.me == 0:
            problem = self._write(sections)
            if self._as_json:
                print(self._document(sections), flush=True)
            else:
                verdict = "The job works." if findings.passed(sections) else "The job has failed."
                ending = "" if problem else f" To report a problem, attach {self._output}."
                print(report.page(sections, verdict + ending), flush=True)
            if problem:
                print(report.printable(f"pyshmem doctor: {problem}"), file=sys.stderr, flush=True)
                return False
        return findings.passed(sections)

    def _save(self) -> None:
        """A crash or the launcher may end this process at any moment, and then this is the report."""
        if self.me == 0:
            self._write(findings.sections(self, "the job ended during this stage"))

    def _give_up(self) -> None:
        self.conclude(f"nothing happened for {self._seconds:g} s, while PE 0 was {self.own.activity}")
        os._exit(1)

    def _document(self, sections: report.Sections) -> str:
        pes = [vars(record) for record in self.records]
        document = {"passed": findings.passed(sections), "findings": report.as_list(sections), "pes": pes}
        return json.dumps(document, indent=1, default=vars)

    def _write(self, sections: report.Sections) -> str:
        """Returns why the file could not be written, if it could not."""
        try:
            self._output.write_text(self._document(sections) + "\n")
        except OSError as error:
            return f"{self._output} cannot be written ({error.strerror}); name another file with --output"
        return ""
