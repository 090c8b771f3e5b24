"""The actions of the two LLVM environments, in order."""

# Llvm-v1's, as `opt -passes` takes them. Each pass is one that LLVM's own -O3 or -Oz runs, so it
# keeps a program's meaning. Experimental ones, such as newgvn and gvn-sink, may not.
PIPELINES = (
    "aggressive-instcombine,reassociate",
    "argpromotion,deadargelim",
    "bdce,adce",
    "correlated-propagation",
    "early-cse<memssa>",
    "elim-avail-extern,globaldce,constmerge",
    "function(loop(indvars,loop-deletion))",
    "function(loop(loop-idiom,loop-unroll-full))",
    "function(loop-mssa(loop-rotate,licm))",
    "gvn",
    "inferattrs,function-attrs",
    "inline",
    "instcombine,simplifycfg",
    "instsimplify,simplifycfg<hoist-common-insts;sink-common-insts;no-keep-loops;switch-to-lookup>",
    "ipsccp,globalopt",
    "jump-threading",
    "lower-expect,sroa",
    "memcpyopt,dse",
    "mldst-motion,tailcallelim",
)
ANALYSIS = "require<globals-aa>"
"""The analysis that precedes each pipeline, so that passes know which globals a call touches."""
OPTIONS = "-inline-threshold=0", "-inline-call-penalty=0"
"""The options that make the inliner weigh size alone."""

# Llvm-v0's: each one's name in `opt`, and in llvmlite.
PASSES = {
    "adce": "aggressive_dce",
    "aggressive-instcombine": "aggressive_instcombine",
    "argpromotion": "argument_promotion",
    "break-crit-edges": "break_critical_edges",
    "constmerge": "constant_merge",
    "deadargelim": "dead_arg_elimination",
    "dse": "dead_store_elimination",
    "function-attrs": "post_order_function_attributes",
    "globaldce": "global_dead_code_eliminate",
    "globalopt": "global_opt",
    "inline-once": "always_inliner",  # llvmlite lacks the real inliner; see `compiler.py`
    "instcombine": "instruction_combine",
    "ipsccp": "ipsccp",
    "jump-threading": "jump_threading",
    "lcssa": "lcssa",
    "loop-deletion": "loop_deletion",
    "loop-reduce": "loop_strength_reduce",
    "loop-rotate": "loop_rotate",
    "loop-simplify": "loop_simplify",
    "loop-unroll": "loop_unroll",
    "lower-atomic": "lower_atomic",
    "lower-invoke": "lower_invoke",
    "lower-switch": "lower_switch",
    "memcpyopt": "mem_copy_opt",
    "mergefunc": "merge_functions",
    "newgvn": "new_gvn",
    "partial-inliner": "partial_inliner",
    "reassociate": "reassociate",
    "rpo-function-attrs": "rpo_function_attrs",
    "sccp": "sccp",
    "simplifycfg": "simplify_cfg",
    "sink": "sinking",
    "sroa": "sroa",
    "strip": "strip_symbols",
    "strip-nondebug": "strip_non_debug_symbols",
    "tailcallelim": "tail_call_elimination",
}


def pipeline_for(action: str, llvm_version: int) -> str:
    """Return the argument of `opt -passes` for one of `PIPELINES`."""
    if llvm_version >= 18:  # its `instcombine` aborts if a second round would change more
        action = action.replace("instcombine,simp", "instcombine<no-verify-fixpoint>,simp")
    return f"{ANALYSIS},{action}"
