site_name: metagrad
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [.ci/fence_examples.py]
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
            docstring_section_style: list
nav:
  - index.md
  - Start: [concepts.md, from-higher.md, models.md, training.md, resuming.md]
  - Guides:
      - fewshot.md
      - data.md
      - tuning.md
      - optimizers.md
      - inner-loops.md
      - pretrained.md
      - attribution.md
      - data-choice.md
      - memory.md
      - replay.md
      - choosing.md
      - scaling.md
      - troubleshooting.md
      - diagnostics.md
      - hooks.md
  - Reference:
      [api.md, commands.md, reference.md, exactness.md, performance.md, results.md, contributing.md]
