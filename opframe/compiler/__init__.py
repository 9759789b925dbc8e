"""What joins the passes to the runtime: `of.compile`, eager calls, and the plan cache that both use."""
