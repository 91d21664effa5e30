site_name: fabricore
theme: readthedocs
nav:
  - index.md
  - tutorial.md
  - recipes.md
  - launching.md
  - lasting-ranks.md
  - collectives.md
  - tensor-ops.md
  - training.md
  - steps.md
  - compare.md
  - data.md
  - sharding.md
  - checkpoints.md
  - hugging-face.md
  - spatial.md
  - clusters.md
  - testing.md
  - debugging.md
  - performance.md
  - compat.md
  - porting.md
  - accelerate.md
  - extending.md
  - architecture.md
  - api.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            inherited_members: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            members_order: source
            filters: ["!^_"]
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
