"""Decides what is news, and says it once."""

from __future__ import annotations

from tracer.model import Job
from tracer.target.ending import OomKills
from tracer.text import decode, format_bytes
from tracer.views.exports.common import process_name
from tracer.watching.case import Case, event_of, headline_of
from tracer.watching.folder import SUMMARY, Folder
from tracer.watching.member import Member
from tracer.watching.notices import Notices


class Alerts:
    def __init__(self, notices: Notices, folder: Folder) -> None:
        self._notices, self._folder, self._oom_kills = notices, folder, OomKills()

    def close(self) -> None:
        self._oom_kills.close()

    def welcome(self, member: Member) -> None:
        self._oom_kills.forget(member.identity.pid)

    def report(self, member: Member, case: Case) -> None:
        event, headline = event_of(case), f"{member}: {headline_of(case)}"
        if event and (event not in member.alerts or not case.repeats):
            self._alert(event, member, headline, case)
        else:
            self._notices.tell(headline + self._reference_to(case))

    def report_abandoned(self, case: Case) -> None:
        """One whose service was killed, perhaps together with its process."""
        name, job = process_name(case.command), case.result.target.job if case.result else None
        if event := event_of(case):
            self._send(event, f"{name} (pid {case.pid}): {headline_of(case)}", name, case.pid, job, case)

    def report_untouchable(self, member: Member) -> None:
        if "job" not in member.alerts:
            why = "It is a user's, so it is investigated only with --jobs."
            self._alert("job", member, f"{member}: {member.describe_growth()}. {why}", None)

    def report_end(self, member: Member) -> None:
        """A job that grew and then finished is no news."""
        was_killed = member.identity.pid in self._oom_kills
        if member.alerts - {"job"} or (was_killed and (member.alerts or member.is_expected)):
            how = "was killed by the OOM killer" if was_killed else "has ended"
            words = f"{member} {how}, at {format_bytes(member.levels.own_bytes)} of its own memory."
            self._alert("ended", member, words, member.case)
        elif member.is_expected:
            self._notices.tell(f"{member} has ended")

    def _reference_to(self, case: Case | None) -> str:
        path = case and self._folder.file(case.name, SUMMARY)
        return f" See {path}" if path and path.exists() else ""

    def _alert(self, event: str, member: Member, headline: str, case: Case | None) -> None:
        member.alerts.add(event)
        self._send(event, headline, member.name, member.identity.pid, member.job, case)

    def _send(
        self, event: str, headline: str, name: str, pid: int, job: Job | None, case: Case | None
    ) -> None:
        facts: dict[str, object] = {"process": name, "pid": pid}
        facts |= dict(zip(("job_id", "slot", "job_owner"), job or Job(None, None, None)))
        facts["summary"] = case and self._folder.file(case.name, SUMMARY)
        facts["recording"] = case and case.recording and self._folder.file(case.recording)
        body = decode(self._folder.read(case.name + SUMMARY)) if case else ""
        self._notices.alert(event, headline + self._reference_to(case), facts, body)
