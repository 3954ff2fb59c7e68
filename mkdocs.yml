site_name: vecrt
site_dir: build/site
strict: true
theme: readthedocs
hooks: [scripts/site_hooks.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /examples/
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
            docstring_options: {warnings: false}
nav:
  - Index by task: index.md
  - Starting: [installing.md, tutorial.md, migrating.md]
  - Stepping envs:
      [settings.md, workers.md, failures.md, waiting.md, multi-agent.md, control.md, snapshots.md, acting.md,
       sensors.md, graphs.md]
  - Training: [training.md, experiments.md, networks.md, run-folders.md]
  - Clusters: [ray.md, workers/README.md]
  - Reference: [api.md, benchmarks.md, structure.md, CONTRIBUTING.md, CHANGELOG.md]
