"""Prints, as JSON, the rows or the refusal for each entry. The Hub's client reads its address once, at import."""

import json
import socket
import sys

import datasets

from adaptgrit.dataset.layouts.detection import LayoutReader
from adaptgrit.dataset.readers.locate import locate_sources
from adaptgrit.dataset.readers.source import ReadOptions
from adaptgrit.utils.errors import InputError


def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise socket.gaierror(f"{arguments[0]} is not the stand-in")


def read(entry, side):
    try:
        (source,) = locate_sources(entry, ReadOptions(LayoutReader().score_header), side)
        return [row.value["text"] for row in source.rows()]
    except InputError as error:
        return str(error)


if __name__ == "__main__":
    sys.addaudithook(refuse_other_hosts)
    # Both would call hosts other than the endpoint.
    datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    print(json.dumps([read(*case) for case in json.loads(sys.argv[1])]))
