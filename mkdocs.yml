# The manual as a site. `make docs` builds it, and `mkdocs serve` shows it.
site_name: pyshmem
site_description: One-sided communication (OpenSHMEM) for Python, on CPUs and GPUs
site_dir: build/site
strict: true
use_directory_urls: false # The pages can then be opened as files.
exclude_docs: /site/
not_in_nav: /source/
watch: [README.md, CHANGELOG.md, pyshmem]
hooks: [docs/site/pages.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# docs/site/pages.py makes index.md, changelog.md and api/.
nav:
  - Home: index.md
  - Tutorial:
      - tutorial/1-first-job.md
      - tutorial/2-signals.md
      - tutorial/3-kernel.md
      - tutorial/4-queue-pairs.md
      - tutorial/5-two-hosts.md
      - examples.md
  - Guides:
      - Coming from MPI or SHMEM: migrating.md
      - pytorch.md
      - Training on split data: training.md
      - moe.md
      - ops.md
      - kernels.md
      - commands.md
      - vulkan.md
      - running.md
      - clusters.md
  - Debugging:
      - debugging.md
      - troubleshooting.md
      - checking.md
      - tracing.md
      - pytest.md
      - failures.md
  - Reference:
      - reference.md
      - memory-model.md
      - API:
          - api/pyshmem.md
          - api/pyshmem.torch.md
          - api/pyshmem.ops.md
          - api/pyshmem.moe.md
          - api/pyshmem.triton.md
          - api/pyshmem.numba.md
          - api/pyshmem.qp.md
          - api/pyshmem.external.md
          - api/pyshmem.compat.shmem.md
      - changelog.md
  - Performance:
      - performance.md
      - benchmarks.md
  - Development:
      - architecture.md
      - contributing.md
      - testing.md

theme:
  name: material
  font: false # Reading the manual needs no network.
  features: [navigation.tabs, navigation.footer, content.code.copy, toc.follow, toc.integrate]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [assets/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # as on a git host

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site/docstrings.py]
            filters: ["!^_"]
            group_by_category: false
            inherited_members: true
            line_length: 100
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_labels: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
