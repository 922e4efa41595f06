"""All that a run's page knows, as items that its script looks up by key.

report.html holds every item, and `explore` sends those that changed. An update costs in proportion to what is new.
"""

import json
from collections import defaultdict
from itertools import takewhile
from typing import Any

from ..auditing.findings import AuditReport, Finding
from ..runs.secure_rounds import group_members
from ..runs.timeline import Timeline
from .glossary import FIELDS, FINDINGS
from .participation import STATES, Marks, audit_marks
from .record_rows import Chunk, describe_kind, kind_of
from .task_rounds import TaskRounds

_FINDINGS_IN_AN_ITEM = 200


class PageData:
    """The items of one page. `version` counts their changes."""

    def __init__(self) -> None:
        self.version = 0
        self.chunks: list[Chunk] = []
        self.tasks: dict[str, TaskRounds] = defaultdict(TaskRounds)
        self._items: dict[str, tuple[int, str]] = {}  # In the order of their last change.
        self._records = 0
        self._kinds: dict[str, tuple[str, str]] = {}
        self._signers: dict[str, None] = {}
        self._findings: dict[str, list[Finding]] = {}
        self._marks: Marks = {}
        self.put("glossary", {"states": STATES, "fields": FIELDS, "findings": FINDINGS})

    def put(self, key: str, value: Any) -> None:
        """Set an item, unless it has that value already."""
        text = json.dumps(value, separators=(",", ":"), allow_nan=False)
        if key not in self._items or self._items[key][1] != text:
            self._items.pop(key, None)
            self.version += 1
            self._items[key] = self.version, text

    def since(self, version: int) -> str:
        """Return a JSON object of the items that changed after that version."""
        changed = takewhile(lambda item: item[1][0] > version, reversed(self._items.items()))
        return "{" + ",".join(f"{json.dumps(key)}:{text}" for key, (_, text) in changed) + "}"

    def update(self, timeline: Timeline, audit: AuditReport) -> None:
        """Take in the records and findings that are new. Pass the same two objects each time."""
        changed = self._add_records(timeline)
        for task_id in filter(changed.__contains__, timeline.tasks):
            self._update_task(timeline.up_to(task_id))
        self._update_findings(audit)
        self.put("tasks", list(timeline.tasks))
        self.put("signers", list(self._signers))
        self.put("kinds", self._kinds)
        self.put("chunks", len(self.chunks))

    def _add_records(self, timeline: Timeline) -> set[str]:
        """Return the tasks that have new records."""
        new, touched = timeline.entries[self._records :], {}
        for signed in new:
            if not self.chunks or self.chunks[-1].is_full:
                self.chunks.append(Chunk())
            task = timeline.tasks.get(signed.record.task_id)
            self.chunks[-1].add(signed, task.metric if task else "accuracy")
            touched[len(self.chunks) - 1] = self.chunks[-1]
            if (kind := kind_of(signed.record)) not in self._kinds:
                self._kinds[kind] = describe_kind(signed.record)
        for number, chunk in touched.items():
            self.put(f"index/{number}", chunk.index)
        self._records += len(new)
        self._signers |= dict.fromkeys(signed.record.node_id for signed in new)
        return {signed.record.task_id for signed in new}

    def _update_task(self, timeline: Timeline) -> None:
        task, rounds = timeline.task, self.tasks[timeline.task.task_id]
        closed_before = rounds.closed
        for one, described in rounds.read_on(timeline):
            members = f"members/{described['task']}/{one.global_record.record.membership}"
            if members not in self._items:
                self.put(members, one.members)
            self.put(f"round/{task.task_id}/{one.number}", described | {"members": members})
        if rounds.closed > closed_before:
            self.put(f"links/{task.task_id}", rounds.links())
        groups = group_members(timeline) if task.secure and task.secure.groups > 1 else {}
        self.put(f"groups/{task.task_id}", groups)
        self.put(f"clients/{task.task_id}", timeline.clients)
        about = {"server": task.node_id, "rounds": len(timeline.rounds), "planned": task.rounds}
        self.put(f"task/{task.task_id}", about | {"isSecure": task.secure is not None})

    def _update_findings(self, audit: AuditReport) -> None:
        lists = {"findings": audit.findings, "unchecked": audit.unchecked, "notes": audit.notes}
        if lists == self._findings:
            return
        for name, found in lists.items():
            for first in range(0, len(found), _FINDINGS_IN_AN_ITEM):
                part = slice(first, first + _FINDINGS_IN_AN_ITEM)
                if found[part] != self._findings.get(name, [])[part]:
                    self.put(f"{name}/{first // _FINDINGS_IN_AN_ITEM}", list(map(vars, found[part])))
        self.put("audit", {name: -(-len(found) // _FINDINGS_IN_AN_ITEM) for name, found in lists.items()})
        self._findings = {name: list(found) for name, found in lists.items()}
        marks = audit_marks(audit)
        for task_id, number in marks.keys() | self._marks.keys():
            if (marked := marks.get((task_id, number), {})) != self._marks.get((task_id, number)):
                self.put(f"marks/{task_id}/{number}", list(marked.items()))
        self._marks = marks
