site_name: srdlab
site_dir: build/manual
use_directory_urls: false # so that the pages open from the disk
strict: true
hooks: [ci/manual_hooks.py, ci/manual_tables.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

theme:
  name: readthedocs
  highlightjs: false # which would come from the network
  navigation_depth: 2

extra_css: [manual.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [pytest]
          options:
            filters: ["!^_"]
            members_order: source
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - installing.md
      - tutorial.md
      - what-a-pass-proves.md
  - By task:
      - applications.md
      - maintainers.md
      - hardware.md
      - writing-tests.md
      - hunt-programs.md
      - diagnosis.md
      - ci.md
  - Reference:
      - cli.md
      - commands.md
      - formats.md
      - faults.md
      - deterministic.md
      - wire.md
      - tracing.md
      - devices.md
      - limits.md
      - fidelity.md
      - scenarios.md
      - hunt.md
      - fabtests.md
      - conform.md
      - rxe.md
      - provider.md
      - upstream-bugs.md
      - performance.md
      - python-api.md
      - glossary.md
  - The project:
      - architecture.md
      - contributing.md
      - changelog.md
