"""Save a whole database as text, load it again, and read its version, all without the library."""

import json
import re
import sqlite3
import subprocess
from contextlib import closing
from urllib.parse import urlsplit

import anyio
import coredis
import psycopg
import pymysql
from pymysql.constants import CLIENT

FILES = {
    "sqlite": "sqlite.sql",
    "postgresql": "postgresql.sql",
    "mysql": "mysql.sql",
    "redis": "redis.jsonl",
}


def kind_of(url):
    return urlsplit(url).scheme


def _connect(url):
    address = urlsplit(url)
    if address.scheme == "sqlite":
        return sqlite3.connect(address.path[1:], isolation_level=None, timeout=30)
    if address.scheme == "postgresql":
        return psycopg.connect(url, autocommit=True)
    return pymysql.connect(
        host=address.hostname,
        port=address.port,
        user=address.username,
        database=address.path[1:],
        autocommit=True,
        client_flag=CLIENT.MULTI_STATEMENTS,
    )


def sql(url, statement):
    with closing(_connect(url)) as connection, closing(connection.cursor()) as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


def redis(url, *commands):
    """Run commands in order, and return their replies."""

    async def run():
        async with coredis.Redis.from_url(url) as client:
            return [await client.eval("return redis.call(unpack(ARGV))", args=c) for c in commands]

    return anyio.run(run)


def stored_version(url):
    if kind_of(url) == "redis":
        return int(*redis(url, ["GET", "runtime:schema"]))
    return sql(url, "SELECT max(version) FROM runtime_schema")[0][0]


def load(url, text):
    if kind_of(url) == "redis":
        lines = (json.loads(line, object_hook=_from_hex) for line in text.splitlines())
        redis(url, *lines)
        return
    with closing(_connect(url)) as connection, closing(connection.cursor()) as cursor:
        if kind_of(url) == "sqlite":
            cursor.executescript(text)
        else:
            cursor.execute(text)
            while cursor.nextset():
                pass


def dump(url):
    address = urlsplit(url)
    if address.scheme == "redis":
        lines = (json.dumps(each, default=_to_json) for each in _redis_commands(url))
    elif address.scheme == "sqlite":
        with closing(_connect(url)) as connection:
            lines = list(connection.iterdump())
    else:
        command = {
            "postgresql": ["pg_dump", "--inserts", "--no-owner", url],
            "mysql": [
                *("mariadb-dump", "--no-defaults", "--compact", "--hex-blob", "--user=root"),
                *(f"--host={address.hostname}", f"--port={address.port}", address.path[1:]),
                "--default-character-set=utf8mb4",
            ],
        }[address.scheme]
        # Comments, and what only the dumping version's own client or server would understand.
        noise = re.compile(r"$|--|\\|/\*M?!|SET ")
        lines = subprocess.check_output(command, encoding="utf-8").split("\n")
        lines = (each for each in lines if not noise.match(each))
    return "".join(f"{line}\n" for line in lines)


def words_in(url, words):
    """Those of `words` that are anywhere in the database, as text or as bytes."""
    text = dump(url)
    return [word for word in words if word in text or word.encode().hex() in text.lower()]


def _redis_commands(url):
    for key in sorted(*redis(url, ["KEYS", "*"])):
        kind, time_to_live = redis(url, ["TYPE", key], ["TTL", key])
        if time_to_live != -1:
            continue  # Live events expire, and are no part of the stored format.
        if kind == b"string":
            yield ["SET", key, *redis(url, ["GET", key])]
        elif kind == b"set":
            yield ["SADD", key, *sorted(*redis(url, ["SMEMBERS", key]))]
        elif kind == b"hash":
            (flat,) = redis(url, ["HGETALL", key])
            yield from (["HSET", key, *pair] for pair in sorted(_pairs(flat)))
        else:
            (flat,) = redis(url, ["ZRANGE", key, 0, -1, "WITHSCORES"])
            yield from (["ZADD", key, score, member] for member, score in _pairs(flat))


def _pairs(flat):
    return zip(flat[::2], flat[1::2], strict=True)


def _to_json(value):
    try:
        return value.decode()
    except UnicodeError:
        return {"hex": value.hex()}


def _from_hex(value):
    return bytes.fromhex(value["hex"])
