site_name: stepfn
site_description: The training step for PyTorch as a pure function.
theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]
nav:
  - index.md
  - tutorial.md
  - Guides:
      - concepts.md
      - combinators.md
      - compose.md
      - finetuning.md
      - trainers.md
      - extending.md
      - optimizers.md
      - models.md
      - metrics.md
      - faults.md
      - weights.md
      - transforms.md
      - loop.md
      - checkpoints.md
      - ranks.md
      - trials.md
      - testing.md
      - backends.md
      - xla.md
      - migrating.md
      - examples.md
  - Facts:
      - support.md
      - benchmarks.md
  - Reference:
      - reference/steps.md
      - reference/types.md
      - reference/optim.md
      - reference/loop.md
      - reference/testing.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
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
