site_name: stepfn
site_description: The training step for PyTorch as a pure function.
theme:
  name: material
  font: false  # or each page would load fonts from Google
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
extra_css: [site.css]
nav:
  - Overview: index.md
  - Getting started:
      - tutorial.md
      - migrating.md
      - concepts.md
      - examples.md
  - Language models:
      - finetuning.md
      - trainers.md
  - Building a step:
      - combinators.md
      - models.md
      - optimizers.md
      - metrics.md
      - faults.md
      - weights.md
      - compose.md
      - transforms.md
      - extending.md
  - Running it:
      - loop.md
      - checkpoints.md
      - ranks.md
      - backends.md
      - xla.md
  - Checking it:
      - trials.md
      - testing.md
      - support.md
      - benchmarks.md
  - Reference:
      - reference/steps.md
      - reference/types.md
      - reference/optim.md
      - reference/loop.md
      - reference/testing.md
      - reference/format.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            heading_level: 3
            show_source: false
            show_bases: false
            separate_signature: true
            docstring_section_style: list
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
