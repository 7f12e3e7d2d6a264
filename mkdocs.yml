site_name: opdock
site_description: The conformance suite and op registry for TensorFlow
theme:
  name: readthedocs
  highlightjs: false
extra_css: [tables.css]
use_directory_urls: false
hooks: [docs/op_pages.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_options: {warn_missing_types: false}
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: ops/*
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - toc:
      permalink: true
nav:
  - index.md
  - Getting started:
      - install.md
      - glossary.md
  - Testing kernels:
      - tutorial.md
      - conformance.md
      - checks.md
      - bench.md
      - standard.md
      - vendors.md
      - testing-an-op.md
  - Models and programs:
      - porting.md
      - porting-keras.md
      - running-programs.md
      - models.md
      - chains.md
      - runtimes.md
  - Calling ops:
      - builders.md
      - lstm.md
      - optimizers.md
      - cudnn.md
      - tpu-embedding.md
  - Extending opdock:
      - plugins.md
      - declaring-ops.md
      - fused-kernels.md
      - recurrent.md
  - Findings:
      - scoreboard.md
      - tensorflow-defects.md
  - Reference:
      - api.md
      - ops/index.md
      - stability.md
      - limits.md
      - performance.md
      - architecture.md
