site_name: vecenv
theme:
  name: readthedocs
  navigation_depth: 3
extra_css: [docs/site.css]
strict: true
hooks: [scripts/mkdocs_hook.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, vecenv]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - vecenv: README.md
  - Guides:
      - docs/guides/speed.md
      - docs/guides/off-policy.md
      - docs/guides/on-policy.md
      - docs/guides/evaluate.md
      - docs/guides/datasets.md
      - docs/guides/survive.md
      - docs/guides/migrate.md
      - docs/guides/machines.md
  - Reference:
      - docs/reference/runners.md
      - docs/reference/collecting.md
      - docs/reference/buffers.md
      - docs/reference/failures.md
      - docs/reference/resuming.md
      - docs/reference/commands.md
      - docs/reference/integrations.md
      - docs/api.md
      - docs/formats.md
  - The project:
      - docs/benchmarks.md
      - docs/platforms.md
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md
