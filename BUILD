# Third-party packages come from the Python on PATH: see docs/install.md.

load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

exports_files(["LICENSE"])

py_library(
    name = "jirx",
    srcs = glob(["jirx/**/*.py"]),
    data = glob(
        ["jirx/**"],
        exclude = [
            "**/*.py",
            "**/__pycache__/**",
        ],
    ),
    imports = ["."],
)

py_binary(
    name = "cli",
    srcs = ["jirx/__main__.py"],
    main = "jirx/__main__.py",
    deps = [":jirx"],
)

TESTS = glob(["tests/**/*_test.py"])

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(
        [
            "benchmarks/*.py",
            "tests/**/*.py",
            "tools/*.py",
        ],
        exclude = TESTS,
    ),
    # One test runs the examples in the docs, and another looks for each op's name in every test.
    data = TESTS + glob(
        [
            "*.md",
            "LICENSE",
            "colab/*.ipynb",
            "docs/**",
            "examples/*.py",
            "tests/**/*.tsv",
        ],
        allow_empty = True,
    ),
    visibility = ["//visibility:private"],
    deps = [":jirx"],
)

# tests/ops/primitives_test.py is //:tests/ops/primitives_test.
[
    py_test(
        name = path.removesuffix(".py"),
        srcs = [
            path,
            "tests/bazel_main.py",
        ],
        args = [path.removesuffix(".py").replace("/", ".")],
        main = "tests/bazel_main.py",
        deps = [":test_support"],
    )
    for path in TESTS
]
