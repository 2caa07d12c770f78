import string
import urllib.parse

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.notebook import credentials


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://s3cret@host/a.zip", "https://***@host/a.zip"),
        ("git+https://me:s3cret@host/r.git@v1#egg=a", "git+https://***@host/r.git@v1#egg=a"),
        ("https://me@mail.org:s3/c@ret@host/a", "https://***@host/a"),
        ("['https://a:b@one', 'https://c@two']", "['https://***@one', 'https://***@two']"),
        ("404 for https://host/a?private_token=abc.", "404 for https://host/a?private_token=***"),
        ("https://host/a?sv=2024&sig=a%2Fb&se=1", "https://host/a?sv=2024&sig=***&se=1"),
        (f"https://host/a?x={'q' * 32}#top", "https://host/a?x=***#top"),
        ("nothing at /work/https:/s3cret@host/a", "nothing at /work/https:/***@host/a"),
        ("retries exceeded with url: /a?token=b (", "retries exceeded with url: /a?token=*** ("),
        (f"Bearer hf_{'a1' * 17}!", "Bearer ***!"),
    ],
)
def test_credentials_are_masked(text, expected):
    assert credentials.redact(text) == expected == credentials.redact(expected)


@pytest.mark.parametrize(
    "text",
    [
        "git+https://host/repo.git@main",
        "git+https://host:8443/repo.git@main",
        "git+ssh://git@host/repo.git",
        "git+https://${GITHUB_TOKEN}@host/repo.git",
        "https://me:${PASSWORD}@host/a.zip?token=${TOKEN}",
        "https://host/a.zip?download=true",
        "gs://bucket/shard-?.tfrecord",
        "data/hf_models_of_the_second_experiment_in_march",
        "Is the key=value form taken? Ask me@example.com.",
    ],
)
def test_other_text_is_left_alone(text):
    assert credentials.redact(text) == text


@settings(derandomize=True)
@given(st.text(string.printable, min_size=1), st.text(string.ascii_lowercase), st.booleans())
def test_urllib_finds_the_same_place_and_no_secret(secret, user, is_in_query):
    quoted = urllib.parse.quote(f"s{secret}", safe="")
    url = f"https://{user}:{quoted}@example.com:81/a@b?ref=v1" + f"&token={quoted}" * is_in_query
    parts = urllib.parse.urlsplit(credentials.redact(f"from {url} on").split()[1])
    assert (parts.username, parts.password) == ("***", None)
    assert (parts.hostname, parts.port, parts.path) == ("example.com", 81, "/a@b")
    assert parts.query == "ref=v1" + "&token=***" * is_in_query
