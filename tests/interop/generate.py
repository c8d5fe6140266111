"""Seeded specs and indexing expressions, mostly valid and sometimes not."""

import random

import tensorstore as ts

from conftest import DTYPES, numpy_dtype

LABELS = ["x", "y", "z", "t", "u", "v"]


def v2_dtype(name):
    dtype = numpy_dtype(name)
    return dtype.str if dtype.type.__module__ == "numpy" else name


def parse_index(text):
    class Key:
        def __getitem__(self, key):
            return key

    return eval(f"key[{text or '()'}]", {"key": Key()})


def apply(view, op):
    name, argument = op
    if name == "index":
        return view[parse_index(argument)]
    if name == "index_axis":
        return view[ts.d[argument[0]][parse_index(argument[1])]]
    if name == "T":
        return view.T
    if name == "transpose":
        return view.transpose(argument)
    return getattr(view, name)[argument]


class Generator(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def some(self, probability, **members):
        return {name: value for name, value in members.items() if self.chance(probability)}

    def rarely(self, usual, *others):
        return self.choice(others) if self.chance(0.02) else usual

    def extents(self, rank, least=0, most=9):
        return [self.randint(least if self.chance(0.1) else 1, most) for _ in range(rank)]

    def labels(self, rank):
        pool = self.sample(LABELS, min(rank, 6)) + [""] * rank
        return [self.rarely(label, "x") if self.chance(0.7) else "" for label in pool[:rank]]

    def domain(self, rank, prefix=""):
        def bounds(low, high, infinity):
            values = [
                infinity if self.chance(0.15) else self.randint(low, high) for _ in range(rank)
            ]
            return [[value] if self.chance(0.3) else value for value in values]

        upper = self.choice(["shape", "exclusive_max", "inclusive_max"])
        members = self.some(
            0.6, inclusive_min=bounds(-4, 2, "-inf"), **{upper: bounds(1, 9, "+inf")}
        )
        members |= self.some(0.3, labels=self.labels(rank), rank=self.rarely(rank, rank + 1, -1))
        return {prefix + name: value for name, value in (members or {"rank": rank}).items()}

    def transform(self, output_rank):
        if self.chance(0.4):
            return self.domain(output_rank, "input_")
        rank, outputs = self.randint(0, 3), []
        for _ in range(output_rank):
            output = self.some(0.5, offset=self.randint(-2, 6))
            if rank and self.chance(0.8):
                output["input_dimension"] = self.rarely(self.randrange(rank), rank)
                output |= self.some(0.4, stride=self.choice([-2, -1, 0, 1, 2, 3]))
            outputs.append(output | self.rarely({}, {"stride": 2}, {"step": 1}))
        return self.domain(rank, "input_") | {"output": outputs}

    def term(self, low, high):
        def end():
            return self.randint(low - self.chance(0.05), high + self.chance(0.05))

        if self.chance(0.25):
            return str(min(end(), high - self.chance(0.9)))
        step = self.rarely(self.choice(["", "", "", 1, 2, 3, -1, -2]), 0)
        ends = sorted([end(), end()])
        if step and step < 0:
            ends = [ends[1] - 1, ends[0] - 1]
        start, stop = (value if self.chance(0.6) else "" for value in ends)
        return f"{start}:{stop}:{step}"

    def op(self, view):
        """One operation that is likely to suit `view`."""
        rank = view.rank or 0
        spans = [
            (d.inclusive_min, d.exclusive_max) if d.finite else (-3, 8) for d in view.domain or []
        ] or [(-3, 8)] * rank
        names = [
            label or axis
            for axis, label in enumerate(view.domain.labels if view.domain else [""] * rank)
        ]
        kind, count = self.random(), self.rarely(rank, rank + 1)
        if kind < 0.55:
            taken = self.randint(0, rank)
            if self.chance(0.3):
                terms = ["..."] + [self.term(*span) for span in spans[rank - taken :]]
            else:
                terms = [self.term(*span) for span in spans[:taken]]
            for extra in ["None"] * self.chance(0.25) + self.rarely([], ["..."], ["0"] * 4):
                terms.insert(self.randint(0, len(terms)), extra)
            return "index", ", ".join(terms)
        if kind < 0.62 and rank:
            axis = self.randrange(rank)
            return "index_axis", [self.choice([names[axis], axis - rank]), self.term(*spans[axis])]
        if kind < 0.68:
            return "T", None
        if kind < 0.78:
            return "transpose", [self.rarely(name, 0, "q") for name in self.sample(names, rank)]
        if kind < 0.93:
            name = self.choice(["translate_by", "translate_to"])
            return name, [self.rarely(self.randint(-5, 5), 2**62 - 5) for _ in range(count)]
        return "label", self.labels(count)

    def fill(self, name):
        if name == "bool":
            return self.chance(0.5)
        if "int" in name:
            return self.rarely(self.randint(0, 1), -200, 0.5)
        floats = ["AQ=="] * (name == "float4_e2m1fn") + [
            0,
            1,
            0.1,
            -2.5,
            "NaN",
            "Infinity",
            "-Infinity",
        ]
        return self.choices(floats, k=2) if "complex" in name else self.choice(floats)

    def compressor(self):
        level = self.some(0.5, level=self.rarely(self.randint(1, 6), 99))
        blosc = self.some(
            0.5,
            cname=self.choice(["lz4", "zstd", "blosclz", "zlib", "lz4hc", "snappy"]),
            clevel=self.randint(0, 5),
            shuffle=self.randint(-1, 2),
        )
        kinds = [{"id": name} | level for name in ["zstd", "zstd", "gzip", "zlib"]]
        return self.rarely(
            self.choice([None, None, {"id": "blosc"} | blosc, *kinds]), {"id": "lzma"}
        )

    def codecs(self, chunks, may_shard=True):
        def codec(name, **settings):
            return (
                {"name": name, "configuration": settings} if settings or self.chance(0.3) else name
            )

        codecs = []
        while self.chance(0.25):
            order = self.sample(range(len(chunks)), len(chunks))
            if self.chance(0.2):
                order = list(reversed(range(len(chunks))))
                codecs.append(codec("transpose", order="F"))
            else:
                codecs.append(codec("transpose", order=order))
            chunks = [chunks[axis] for axis in order]
        if may_shard and chunks and self.chance(0.35):
            inner = [self.choice([d for d in range(1, n + 1) if n % d == 0]) for n in chunks]
            endian = codec("bytes", endian=self.choice(["little", "big"]))
            settings = self.some(
                0.6,
                codecs=self.codecs(inner, may_shard=False),
                index_location=self.choice(["start", "end"]),
                index_codecs=[endian] + ["crc32c"] * self.chance(0.7),
            )
            return [*codecs, codec("sharding_indexed", chunk_shape=inner, **settings)]
        if self.chance(0.5):
            codecs.append(codec("bytes", **self.some(0.7, endian=self.choice(["little", "big"]))))
        while self.chance(0.45):
            shuffle = self.choice(["noshuffle", "shuffle", "bitshuffle"])
            choices = [
                codec("crc32c"),
                codec("gzip", **self.some(0.5, level=self.randint(0, 9))),
                codec(
                    "zstd", **self.some(0.5, level=self.randint(-3, 5), checksum=self.chance(0.5))
                ),
                codec(
                    "blosc", **self.some(0.5, cname="zstd", clevel=1, shuffle=shuffle, typesize=4)
                ),
            ]
            codecs.append(self.rarely(self.choice(choices), "lzma", codec("transpose", order="C")))
        return codecs

    def metadata(self, driver, name, shape, essential=1.0):
        """`essential` is the chance of each member that has no default."""
        chunks, separator = self.extents(len(shape), 1, 6), self.choice("./")
        if driver == "zarr":
            dtype = v2_dtype(name).replace("<", self.choice("<<>"))
            return self.some(essential, shape=shape, chunks=chunks, dtype=dtype) | self.some(
                0.4,
                compressor=self.compressor(),
                fill_value=self.fill(name) if self.chance(0.7) else None,
                order=self.choice("CF"),
                dimension_separator=separator,
                filters=None,
                zarr_format=self.rarely(2, 3),
            )
        grid = {"name": "regular", "configuration": {"chunk_shape": chunks}}
        keys = {"name": self.choice(["default", "v2"])}
        return (
            self.some(essential, shape=shape, chunk_grid=grid, data_type=name)
            | self.some(0.8, codecs=self.codecs(chunks))
            | self.some(
                0.3,
                fill_value=self.fill(name),
                chunk_key_encoding=keys | self.some(0.6, configuration={"separator": separator}),
                dimension_names=[label or None for label in self.labels(len(shape))],
                attributes=self.some(0.7, note=[1, "two"]),
                zarr_format=self.rarely(3, 2),
            )
        )

    def context(self):
        limit = self.some(0.8, limit=self.rarely(self.choice([1, 128, "shared"]), 0))
        pool = {"total_bytes_limit": self.choice([0, 10**10])}
        resources = {"file_io_concurrency": limit, "cache_pool#remote": pool, "file_io_sync": False}
        retries = self.some(0.5, max_retries=3, initial_delay="500ms")
        return self.some(0.5, **resources, s3_request_retries=retries) | self.rarely(
            {}, {"gpu": {}}
        )

    def kvstore(self, may_nest=True):
        path = self.rarely(self.choice(["a", "a/b/", "é 1/%41"]), "a//b", "a/../b")
        bucket = self.rarely("my-bucket", "x", "a b c")
        if self.chance(0.35):
            start = self.choice(["file:///", "memory://", "s3://B/", "gs://B/", "gcs_grpc://B/"])
            start = self.rarely(start.replace("B", bucket), "ftp://", "file://relative/", "/")
            return start + path.replace(" ", "%20") + self.rarely("", "?a", "%", "|ocdbt:k")
        driver = self.choice(["file", "memory", "s3", "gcs", "gcs_grpc"] + ["ocdbt"] * may_nest)
        members = {
            "file": lambda: self.some(0.2, file_io_concurrency={"limit": 2}, file_io_sync=False),
            "memory": lambda: self.some(0.3, atomic=self.chance(0.5)),
            "s3": lambda: self.some(0.4, endpoint="http://127.0.0.1:9000", aws_region="eu-west-1"),
            "ocdbt": lambda: self.some(
                0.4, config={"max_inline_value_bytes": 9}, assume_config=True
            ),
        }.get(driver, dict)()
        members |= {"base": self.kvstore(False)} if driver == "ocdbt" else {}
        members |= {"bucket": bucket} if driver in ["s3", "gcs", "gcs_grpc"] else {}
        path = "/" + path if driver == "file" and self.chance(0.7) else path
        members |= self.some(0.8, path=path) | self.some(0.1, context=self.context())
        # TensorStore lets an unknown member of this one driver pass.
        members |= self.rarely({}, {"paths": "a"}) if driver != "gcs_grpc" else {}
        return {"driver": self.rarely(driver, "nfs")} | members

    def nested(self, name, shape):
        if shape:
            return [self.nested(name, shape[1:]) for _ in range(self.rarely(shape[0], 1))]
        if name == "bool":
            return self.chance(0.5)
        return self.randint(0, 1) if "int" in name else self.randint(1, 60) / 10

    def spec(self, rank):
        driver = self.choice(["zarr", "zarr", "zarr3", "zarr3", "array", "cast"])
        name, shape = self.choice(DTYPES), self.extents(rank)
        spec = self.some(0.15, rank=self.rarely(rank, 5, 33), context=self.context())
        if self.chance(0.25):
            spec = {"transform": self.transform(self.rarely(rank, 1))}
        if driver == "array":
            spec |= {"dtype": name, "array": self.nested(name, [min(n, 3) for n in shape])}
        elif driver == "cast":
            spec |= {"base": self.spec(rank)} | self.some(0.9, dtype=name)
        else:
            spec |= self.some(
                0.9, kvstore=self.kvstore(), metadata=self.metadata(driver, name, shape, 0.85)
            )
            spec |= self.some(0.2, dtype=self.rarely(name, "int8", "float"), path="p/q")
            flags = "create open delete_existing assume_metadata assume_cached_metadata"
            flags += " fill_missing_data_reads store_data_equal_to_fill_value recheck_cached_data"
            spec |= self.some(0.15, **{flag: self.chance(0.6) for flag in flags.split()})
            domain = {"shape": self.rarely(shape, [7])} | self.some(0.3, labels=list("abc"[:rank]))
            spec |= self.some(0.1, schema=self.some(0.6, dtype=name, rank=rank, domain=domain))
        return {"driver": self.rarely(driver, "n6")} | spec | self.rarely({}, {"metdata": {}})

    def sharding(self, rank):
        mesh = self.choice(["a=1,b=1", "a=2,b=2", "a=3,b=2", "a=1,b=4"])
        partition = [[] for _ in range(rank)]
        for name in "ab" * (rank > 0):
            if self.chance(0.6):
                self.choice(partition).append(name)
        return {"mesh": mesh, "partition": partition}
