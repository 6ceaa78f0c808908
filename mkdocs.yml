site_name: vecenv
theme:
  name: readthedocs
  navigation_depth: 3
strict: true
hooks: [scripts/mkdocs_hook.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, vecenv]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            filters: ["!^_"]

nav:
  - vecenv: README.md
  - Collecting:
      - docs/runners.md
      - docs/batches.md
      - docs/collecting.md
      - docs/actors.md
      - docs/evaluating.md
      - docs/failures.md
  - Storing:
      - docs/buffers.md
      - docs/sampling.md
      - docs/datasets.md
      - docs/checkpoints.md
      - docs/runs.md
      - docs/resuming.md
  - Commands:
      - docs/commands.md
      - docs/check.md
  - With other tools:
      - docs/integrations.md
      - docs/ray.md
      - docs/sharded-replay.md
  - Reference:
      - docs/api.md
      - docs/formats.md
      - docs/platforms.md
      - docs/benchmarks.md
      - CHANGELOG.md
  - Working on vecenv:
      - CONTRIBUTING.md
      - docs/architecture.md
