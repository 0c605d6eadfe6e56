site_name: Stoker
site_description: "A drop-in PyTorch DataLoader: the same batches, bit for bit, sooner"
# The built site can then be opened from disk. Only its search needs a server.
use_directory_urls: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - Switch from torch: moving-from-torch.md
      - Examine a script: doctor.md
      - Tune a slow loader: tuning.md
      - Save and resume: resuming.md
      - Load images: images.md
      - Cache repeated work: cache.md
      - Speed up your own Dataset: own-datasets.md
      - Speed up text: text.md
      - Pad and batch sequences: sequences.md
      - Train on a corpus: corpora.md
      - Use a framework: frameworks.md
      - Run workers on Ray: ray.md
  - Troubleshooting: troubleshooting.md
  - Reference:
      - API: reference.md
      - Compiled operations: operations.md
      - Examples: examples.md
      - Platforms and versions: platforms.md
      - Benchmarks: benchmarks.md
      - Changelog: changelog.md
  - Development:
      - Design: design.md
      - Contributing: contributing.md
      - Licence: licence.md

theme:
  name: material
  font: false # Web fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: black
      accent: deep orange
      toggle: { icon: material/weather-night, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: black
      accent: deep orange
      toggle: { icon: material/weather-sunny, name: Switch to light mode }

extra_css: [style.css]

markdown_extensions:
  - admonition
  - tables
  - toc: { permalink: true, toc_depth: 4 }
  - pymdownx.highlight
  - pymdownx.superfences

hooks: [tools/site/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            extensions: [tools/site/docstrings.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
