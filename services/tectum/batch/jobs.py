"""The two kinds of batch: a file of requests, and files to be made into a table."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

from tectum.batch.files import InputLine, Json, ResultFile, error_message, read_lines
from tectum.batch.folder import FileQuestion, find_files, request_for
from tectum.batch.table import TABLE_SUFFIXES, FileResult, write_table
from tectum.runtime.errors import StartupError

# A table is rewritten as answers come, but that may take only this part of the time.
_WRITING_SHARE = 0.05


class BatchJob(ABC):
    ids: list[str]  # Of every request, answered or not.
    results: ResultFile

    @abstractmethod
    def is_done(self, id: str) -> bool: ...

    @abstractmethod
    def unsent(self) -> Iterator[InputLine]: ...

    @abstractmethod
    def errors(self) -> list[str]:
        """One for each request that has failed."""

    def record(self, line: InputLine, response: Json | None, error: Json | None) -> None:
        self.results.write(line, response, error)

    def close(self) -> None:
        self.results.close()


class RequestFileJob(BatchJob):
    """A line that has failed stays failed, because its result is already in the output."""

    def __init__(self, requests: Path, output: Path) -> None:
        if requests.exists() and not requests.is_file():
            raise StartupError(f"{requests} must be a file, because it is read twice")
        self._requests = requests
        self._errors: dict[str, str | None] = {}
        self.ids = [line.id for line in read_lines(requests)]
        self.results = ResultFile(output, self._note)

    def is_done(self, id: str) -> bool:
        return id in self._errors

    def unsent(self) -> Iterator[InputLine]:
        return (line for line in read_lines(self._requests) if not self.is_done(line.id))

    def errors(self) -> list[str]:
        return [error for id in self.ids if (error := self._errors.get(id)) is not None]

    def _note(self, result: Json) -> None:
        error = result["error"]
        self._errors[result["id"]] = None if error is None else error_message(error)


class TableJob(BatchJob):
    """The results are kept beside the table, which is made from them. Failures are asked again."""

    def __init__(
        self,
        inputs: Sequence[Path],
        output: Path,
        question: FileQuestion,
        schema: Json | None,
        own_files: Sequence[Path],
    ) -> None:
        if output.suffix.lower() not in TABLE_SUFFIXES:
            raise StartupError(
                f"the last name is the table's, so {output} must end in .csv or .jsonl"
            )
        record = output.with_name(f"{output.name}.results")
        if output.exists() and not record.exists():
            raise StartupError(f"{output} exists and {record.name} does not, so it is left alone")
        self._output = output
        self._schema = schema
        self._by_id: dict[str, FileResult] = {}
        files = find_files(inputs, [output, record, *own_files])
        self._lines = [request_for(path, question) for path in files]
        self.ids = [line.id for line in self._lines]
        self.results = ResultFile(record, self._note)
        self._by_id = {id: known for id, known in self._by_id.items() if not known.error}
        self._write()

    def is_done(self, id: str) -> bool:
        return id in self._by_id

    def unsent(self) -> Iterator[InputLine]:
        """Copies of one file share an answer."""
        return iter({line.id: line for line in self._lines if not self.is_done(line.id)}.values())

    def errors(self) -> list[str]:
        return [f"{name}: {result.error}" for name, result in self._rows() if result.error]

    def record(self, line: InputLine, response: Json | None, error: Json | None) -> None:
        super().record(line, response, error)
        if time.monotonic() >= self._next_write:
            self._write()

    def close(self) -> None:
        self._write()
        super().close()

    def _note(self, result: Json) -> None:
        self._by_id[result["id"]] = FileResult.of(result, has_schema=self._schema is not None)

    def _rows(self) -> list[tuple[str, FileResult]]:
        done = (line for line in self._lines if self.is_done(line.id))
        return [(str(line.custom_id), self._by_id[line.id]) for line in done]

    def _write(self) -> None:
        began = time.monotonic()
        fields = (self._schema or {}).get("properties")
        write_table(self._output, self._rows(), fields if isinstance(fields, dict) else ())
        self._next_write = began + (time.monotonic() - began) / _WRITING_SHARE
