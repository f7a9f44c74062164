"""The course and the manual as a static site: `workbench site`. `docs/site.md` describes it."""
