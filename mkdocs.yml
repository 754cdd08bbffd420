site_name: jgprior
site_description: Priors learned by gradient descent, and regularizers from the variation of the loss, in JAX
strict: true
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - index.md
  - tutorial.md
  - In your JAX code: [training.md, regularizers.md, inference.md, derivatives.md, learning.md, networks.md, bounds.md]
  - Configs: [configs.md, config-reference.md]
  - batch-jobs.md
  - "An application: tables and groups": [tables.md, reading.md, groups.md, over-time.md, curves.md, decisions.md, from-r.md]
  - Reference: [theory.md, glossary.md, api.md, architecture.md, mixed-models.md]
  - Measurements: [results.md, benchmarks.md]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/generate.py]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warnings: false}
            docstring_section_style: list
            extensions: [docs/generate.py:FencedDoctests]
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
