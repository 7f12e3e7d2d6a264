site_name: opdock
site_description: A registry of TensorFlow ops with a conformance kit
theme:
  name: readthedocs
  highlightjs: false
use_directory_urls: false
hooks: [docs/op_pages.py]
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
  - Calling ops:
      - builders.md
      - lstm.md
      - optimizers.md
      - cudnn.md
      - tpu-embedding.md
      - ops/index.md
  - Models and programs:
      - porting.md
      - porting-keras.md
      - running-programs.md
  - Kernels and plugins:
      - tutorial.md
      - conformance.md
      - checks.md
      - declaring-ops.md
      - plugins.md
      - recurrent.md
      - fused-kernels.md
  - About:
      - tensorflow-defects.md
      - tensorflow-defects-math.md
      - tensorflow-defects-tensors.md
      - limits.md
      - performance.md
      - architecture.md
