site_name: lightning_collguard
site_dir: build/site
strict: true
use_directory_urls: false # so that the site can be read from disk
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: examples/*
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, examples]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the site loads nothing from other hosts
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # the source is only parsed, so torch is not needed
            docstring_section_style: list
            members: false
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            separate_signature: true

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/which-name.md
      - guides/hangs.md
      - guides/slow-resume.md
      - guides/fabric.md
      - guides/slurm.md
      - guides/sweeps.md
      - guides/rollback.md
      - guides/privacy.md
  - Reference:
      - api.md
      - options.md
      - commands.md
      - verdicts.md
      - timeouts.md
      - recovery.md
      - launchers.md
      - resume.md
      - Experiments: experiments.md
      - stragglers.md
      - Runs: runs.md
      - files.md
      - integrations.md
      - versions.md
  - Project:
      - benchmarks.md
      - Comparison: comparison.md
      - architecture.md
      - contributing.md
      - changelog.md
