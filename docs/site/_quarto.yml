# tools/build_site.py writes sidebar.yml, from the reading order in nbs/index.ipynb and the table of pages in README.md.
project:
  type: website
  render: ["**/*.md", "**/*.ipynb"]

execute:
  enabled: false

format:
  html:
    theme: default # the others load fonts from the network
    html-math-method: mathml # the browser typesets it, so the site also works offline
    from: markdown+gfm_auto_identifiers+lists_without_preceding_blankline-citations
    css: styles.css
    toc: true
    tbl-colwidths: false
    grid:
      body-width: 960px

website:
  page-navigation: true
  search:
    location: sidebar
    type: textbox
  sidebar:
    style: docked
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]
