"""Secrets are masked, and settings are not."""

import json
import random
import string

import pytest

from rollbook.masking import is_masked, masked, masked_command, masked_text, secrets_in

S = "Fake0Secret"
NAMES = """token hf_token HF_TOKEN hf-token hfToken wandb_api_key WANDB_KEY apiKey apikey X-Api-Key
password db.password PGPASSWORD passwd db_pass passphrase secret client_secret
secret_key AWS_SECRET_ACCESS_KEY aws_access_key_id private_key Authorization credentials
auth cookie slack_bot_token my_token token2 api_keys"""
RANDOM = "0f9e8d7c6b5a4f3e2d1c0f9e8d7c6b5a4f3e2d1c"


@pytest.mark.parametrize(
    "name",
    NAMES.split(),
)
def test_a_secret_is_known_by_its_name(name):
    assert masked({"a": [{name: S}]}) == {"a": [{name: "***"}]}
    assert masked_command(["job.py", f"--{name}", S, "--lr", "1"])[2:] == ["***", "--lr", "1"]
    for form in "--{}={}", "+log.{}={}", "Env({}='{}', size=4)", '{{"{}": "{}"}}', "|{}|{}|":
        assert masked_text(form.format(name, S)) == form.format(name, "***")


@pytest.mark.parametrize(
    "config",
    [
        {"max_tokens": 512, "num_tokens": "8", "tokens": ["a", "b"], "token_dim": 4, "token": 3},
        {"tokenizer": "gpt2", "eos_token": "</s>", "pad_token": "PAD", "think_token": "<think>"},
        {"obs_key": "pixels", "key_dim": 8, "actor_key": "policy", "key": "reward", "keys": ["a"]},
        {"rng_key": [0, 42], "secret": 7, "secret_door": "left", "has_key": True, "passes": 3},
        {"forward_pass": "fast", "author": "me", "bypass": "on", "eos_token_id": 50256},
        {"token_file": "hf.txt", "api_key_env": "OPENAI_API_KEY", "password": None, "token": ""},
        {"env": "secret:Maze", "wrappers": ["a.token:Wrap(key='image')", "w.py:W(secret=4)"]},
        {"url": "http://localhost:5000/a@v1?run=2", "repo": "ssh://git@example.org/me/x.git"},
        {"commit": RANDOM, "digest": RANDOM, "model": "sk-learn-baseline-v2", "n": "hf_model"},
        {"env_literals": {"secret": "4", "token": "None", "obs_key": "'state'"}},
        {"command": ["job.py", "--use-token", "--seed", "1", "--max-tokens", "9", "--key", "obs"]},
        {"note": "The secret: patience. Bearer tokens expire, and the key is on the left."},
        {"advice": "give it again, with --env-kwargs api_key=... or {'api_key': ...}"},
        {"maze": ["***", "S*G"], "row": "S***G"},
    ],
)
def test_settings_stay(config):
    assert masked(config) == config
    assert not is_masked(config)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f"postgres://me:{S}@db/x", "postgres://me:***@db/x"),
        (f"redis://:{S}@db:6379", "redis://:***@db:6379"),
        ("postgres://me:p@ss/w0rd@db/x", "postgres://me:***@db/x"),
        ("postgres://me:pa/ss#w0rd@db/x", "postgres://me:***@db/x"),
        (f"git+https://{S}@example.org/x.git@v1", "git+https://***@example.org/x.git@v1"),
        (f"https://h/x?a=1&token={S}&b=2", "https://h/x?a=1&token=***&b=2"),
        (f"https://h/x?X-Amz-Signature={S}&key={S}", "https://h/x?X-Amz-Signature=***&key=***"),
        (f"https://hooks.slack.com/services/T0/B0/{S}", "https://hooks.slack.com/services/***"),
        (f"Server=db;Password={S};Port=1", "Server=db;Password=***;Port=1"),
        (f"host=db password={S} port=1", "host=db password=*** port=1"),
        (f"Args(token={S}, lr=1)", "Args(token=***, lr=1)"),
        (f"-H 'Authorization: Bearer {S}' -v", "-H 'Authorization: Bearer ***' -v"),
        (f"job.py --hf-token {S} --seed 1", "job.py --hf-token *** --seed 1"),
        (f"log:\n  password: {S}\n  lr: 1", "log:\n  password: ***\n  lr: 1"),
        (f"| api_key | {S} too |", "| api_key | *** |"),
        (f"Env(auth=('me', '{S}'), n=1)", "Env(auth=('***', '***'), n=1)"),
        (f"Env(credentials={{'pin': '{S}'}})", "Env(credentials={'pin': '***'})"),
        (json.dumps(json.dumps({"token": S})), json.dumps(json.dumps({"token": "***"}))),
        ("Env(password='it\\'s a b')", "Env(password='***')"),
        ("--password=two words", "--password=***"),
        (f"key={RANDOM}", "key=***"),
        ("see hf_" + "Ab1" * 11, "see ***"),
        ("see sk-proj-" + "Ab1" * 11, "see ***"),
        ("-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY----- ok", "*** ok"),
    ],
)
def test_a_secret_in_text(text, wanted):
    assert (masked_text(text), masked_text(wanted)) == (wanted, wanted)


def test_a_secret_is_masked_wherever_else_it_appears():
    config = {"password": "a b&c1234", "name": "run-a b&c1234", "url": "http://h/a%20b%26c1234"}
    manifest = masked({"config": config, "command": ["job.py", "-p", "a b&c1234"]})
    assert manifest["config"] == {"password": "***", "name": "run-***", "url": "http://h/***"}
    assert manifest["command"] == ["job.py", "-p", "***"]
    assert masked_text("it was a b&c1234.", secrets_in(config)) == "it was ***."


def test_a_short_password_does_not_take_other_words_apart():
    config = {"password": "test", "mode": "latest", "again": "-p test"}
    assert masked(config) == {"password": "***", "mode": "latest", "again": "-p ***"}


def test_what_was_masked_is_known_and_a_literal_stays_one():
    config = masked({"env_literals": {"api_key": repr(S)}, "env": f"e.py:Env(token='{S}')"})
    assert config["env_literals"] == {"api_key": "'***'"}
    assert all(is_masked({name: value}) for name, value in config.items())


def test_no_item_is_lost_when_names_hold_secrets():
    assert list(masked({"http://a:one@h": 1, "http://a:two@h": 2}).values()) == [1, 2]


def test_masking_twice_changes_nothing_more():
    rng = random.Random(0)
    parts = [*"=:'\" |,&(){}@/\n\\", "token", "password", "key", "--", "://", "ab", "x1y2z3", "***"]
    for _ in range(2000):
        once = masked_text("".join(rng.choices(parts, k=rng.randint(1, 12))))
        assert masked_text(once) == once


@pytest.mark.parametrize(
    "unit",
    [
        "a",
        "key=",
        "token=",
        "token='",
        "://",
        "://a:",
        "sk-",
        "eyJaaaaaaaa-",
        " ",
        "password=(",
        "|",
    ],
)
def test_long_text_is_read_once(unit):
    """Quadratic work on these would take hours."""
    assert masked_text("key" + unit * (100_000 // len(unit)))


def test_many_secrets():
    rng = random.Random(0)
    secrets = ["".join(rng.choices(string.ascii_letters, k=12)) for _ in range(2000)]
    config = masked([{"token": each, "name": f"run-{each}"} for each in secrets])
    assert config == [{"token": "***", "name": "run-***"}] * 2000
