# `make docs` builds the reference from the docstrings. It reads the source, and imports no framework.
site_name: gradgate reference
docs_dir: pages
site_dir: ../../build/reference
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - torch.md
  - torch-optim.md
  - lightning.md
  - transformers.md
  - jax.md
  - numpy.md
  - paddle.md
  - mxnet.md
  - megengine.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../../src]
          options:
            allow_inspection: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            members_order: source
            show_bases: false
            show_root_toc_entry: false
            show_source: false
