"""Keep tokens and passwords out of whatever is stored or printed."""

import json
import re
from collections.abc import Mapping
from typing import Any

MASK = "***"
_END = r"""\s"'<>"""  # What ends a URL inside other text.
# `Path` leaves a URL one slash after its scheme.
# A password may hold a slash or an @ that nobody escaped. Digits alone after the colon are a port.
_USER_INFO = re.compile(
    rf"(?:(?<=\w://)|(?<=\w\w:/))(?:[^/:{_END}]*:(?!\d*[/?#])[^@{_END}]*@)?(?:[^/?#{_END}]*@)?(?<=@)"
)
# ssh's usual user name, or an environment variable that stands for the secret.
_NO_SECRET = re.compile(r"git|([\w.-]+:|\$\{\w+\}:)?\$\{\w+\}")
_QUERY = re.compile(rf"\?[\w.-]+=[^{_END}]+")
_QUERY_FIELD = re.compile(r"(?<=[?&;])([\w.-]+)=([^&#]+)")
_SECRET_FIELD = re.compile("token|key|sig|secret|pass|auth|cred|jwt", re.IGNORECASE)
_LONGEST_PLAIN_VALUE = 20
# The forms of Hugging Face's, GitHub's, Kaggle's and GitLab's tokens.
_TOKEN = re.compile(
    r"\b(?:(?:hf|gh[pousr]|KGAT)_[A-Za-z0-9]{30,}|(?:github_pat_|glpat-)[\w-]{20,})"
)
_SECRET_PARAMETER = re.compile(r"(^|_)(TOKEN|API_KEY|ACCESS_KEY|SECRET|SECRET_KEY|PASSWORD)$")


def redact(text: str) -> str:
    """Return `text` with the credentials of its URLs, and any token of a known form, masked.

    Example:
        >>> redact("git+https://me:s3cret@example.com/repo.git@main")
        'git+https://***@example.com/repo.git@main'
        >>> redact("https://example.com/a.zip?ref=main&token=s3cret")
        'https://example.com/a.zip?ref=main&token=***'
    """
    text = _USER_INFO.sub(_mask_user_info, text)
    text = _QUERY.sub(lambda query: _QUERY_FIELD.sub(_mask_field, query[0]), text)
    return _TOKEN.sub(MASK, text)


def redact_all(value: Any) -> Any:
    """Return a copy of nested lists and mappings, such as the parameters, with all text redacted.

    Text under a name such as `HF_TOKEN` is masked whole, whatever its form.

    Example:
        >>> redact_all({"DATA": ["https://s3cret@example.com"], "MY_API_KEY": "abc", "STEPS": 3})
        {'DATA': ['https://***@example.com'], 'MY_API_KEY': '***', 'STEPS': 3}
    """
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, Mapping):
        return {
            name: MASK if _is_secret(name, item) else redact_all(item)
            for name, item in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(map(redact_all, value))
    return value


def redact_json(text: str) -> str:
    """Return a JSON document, such as a notebook, with all text in it redacted."""
    content = json.loads(text)
    redacted = redact_all(content)
    return text if redacted == content else json.dumps(redacted, indent=1, ensure_ascii=False)


def _mask_user_info(match: re.Match[str]) -> str:
    return match[0] if _NO_SECRET.fullmatch(match[0][:-1]) else f"{MASK}@"


def _mask_field(match: re.Match[str]) -> str:
    name, value = match.groups()
    is_secret = _SECRET_FIELD.search(name) or len(value) > _LONGEST_PLAIN_VALUE
    return f"{name}={MASK}" if is_secret and not _NO_SECRET.fullmatch(value) else match[0]


def _is_secret(name: Any, value: Any) -> bool:
    return bool(isinstance(value, str) and value and _SECRET_PARAMETER.search(str(name)))
