"""Renders a template twice: with Jinja2 as transformers sets it up, and with Sluice."""

import datetime
import functools
import json
from unittest import mock

from harness import run
from transformers.utils import chat_template_utils

EPOCH = 1709190245  # a leap day
FAILED = "(failed)"

compile_template = functools.cache(chat_template_utils._compile_jinja_template)


class FrozenClock:
    @staticmethod
    def now():
        return datetime.datetime.fromtimestamp(EPOCH, datetime.UTC).replace(tzinfo=None)


def expected(source, variables):
    with mock.patch.object(chat_template_utils, "datetime", FrozenClock):
        try:
            return compile_template(source).render(**variables)
        except Exception:
            return FAILED


def actual(path, variables):
    result = run("template", path, stdin=json.dumps(variables), env={"SOURCE_DATE_EPOCH": str(EPOCH)})
    if result.returncode == 0:
        return result.stdout.decode()
    assert result.returncode == 1 and result.stderr.count(b"\n") == 1, result.stderr.decode()
    assert b"template line " in result.stderr
    return FAILED
