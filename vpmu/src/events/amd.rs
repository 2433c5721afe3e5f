//! AMD's events, under the names that perf gives them.

use super::quantity::*;
use super::{Catalogue, Event, event, families};

pub const ZEN2: Catalogue = Catalogue { tables: &[ZEN2_ONLY], families: families::ZEN2 };

const ZEN2_ONLY: &[Event] = &[
    // rr refuses to record if this one moves.
    event(0x25, 0x08, "ls_locks.spec_lock_hi_spec", NEVER),
    event(0x29, 0x01, "ls_dispatch.ld_dispatch", speculative(LOADS)),
    event(0x29, 0x02, "ls_dispatch.store_dispatch", speculative(STORES)),
    event(0x29, 0x07, "all_dc_accesses", speculative(LOADS_AND_STORES)),
    event(0x40, 0x00, "ls_dc_accesses", speculative(LOADS_AND_STORES)),
    event(0x43, 0x01, "ls_refills_from_sys.ls_mabresp_lcl_l2", L2_DATA_HITS),
    event(0x43, 0x02, "ls_refills_from_sys.ls_mabresp_lcl_cache", LLC_HITS),
    event(0x43, 0x08, "ls_refills_from_sys.ls_mabresp_lcl_dram", LLC_MISSES),
    event(0x45, 0xF0, "l2_dtlb_misses", WALKS),
    event(0x45, 0xFF, "l1_dtlb_misses", DTLB_MISSES),
    event(0x5A, 0xFF, "ls_hw_pf_dc_fill", NEVER),
    event(0x60, 0x10, "l2_request_g1.cacheable_ic_read", FETCH_MISSES),
    event(0x60, 0x40, "l2_request_g1.rd_blk_x", L1_STORE_MISSES),
    event(0x60, 0x80, "l2_request_g1.rd_blk_l", L1_LOAD_MISSES),
    event(0x60, 0xC8, "l2_cache_accesses_from_dc_misses", L1_MISSES),
    event(0x60, 0xF9, "l2_request_g1.all_no_prefetch", L2_REFERENCES),
    event(0x60, 0xFF, "l2_request_g1", L2_REFERENCES),
    event(0x64, 0x01, "l2_cache_req_stat.ic_fill_miss", NEVER),
    event(0x64, 0x06, "l2_cache_hits_from_ic_misses", FETCH_MISSES),
    event(0x64, 0x08, "l2_cache_req_stat.ls_rd_blk_c", LLC_REFERENCES),
    event(0x64, 0x09, "l2_cache_req_stat.ic_dc_miss_in_l2", LLC_REFERENCES),
    event(0x64, 0x40, "l2_cache_req_stat.ls_rd_blk_l_hit_x", L2_LOAD_HITS),
    event(0x64, 0x70, "l2_cache_hits_from_dc_misses", L2_DATA_HITS),
    event(0x64, 0xF6, "l2_cache_req_stat.ic_dc_hit_in_l2", L2_HITS),
    event(0x76, 0x00, "ls_not_halted_cyc", CYCLES),
    event(0x80, 0x00, "ic_fw32", FETCHES),
    event(0x81, 0x00, "ic_fw32_miss", FETCH_MISSES),
    event(0x84, 0x00, "bp_l1_tlb_miss_l2_hit", FETCH_STLB_HITS),
    event(0x85, 0x07, "l2_itlb_misses", FETCH_WALKS),
    event(0x85, 0xFF, "bp_l1_tlb_miss_l2_tlb_miss", FETCH_WALKS),
    event(0x87, 0x01, "ic_fetch_stall.ic_stall_back_pressure", NEVER),
    event(0x87, 0x02, "ic_fetch_stall.ic_stall_dq_empty", NEVER),
    event(0xA9, 0x00, "de_dis_uop_queue_empty_di0", NEVER),
    event(0xAA, 0x03, "uops_dispatched", MICRO_OPS),
    event(0xC0, 0x00, "ex_ret_instr", INSTRUCTIONS),
    event(0xC1, 0x00, "ex_ret_cops", MICRO_OPS),
    event(0xC2, 0x00, "ex_ret_brn", BRANCHES),
    event(0xC3, 0x00, "ex_ret_brn_misp", MISSED),
    event(0xC4, 0x00, "ex_ret_brn_tkn", TAKEN),
    event(0xC5, 0x00, "ex_ret_brn_tkn_misp", MISSED_TAKEN),
    event(0xC6, 0x00, "ex_ret_brn_far", FAR),
    event(0xC8, 0x00, "ex_ret_near_ret", RETURNS),
    event(0xC9, 0x00, "ex_ret_near_ret_mispred", MISSED_RETURNS),
    event(0xCA, 0x00, "ex_ret_brn_ind_misp", MISSED_INDIRECT),
    event(0xD1, 0x00, "ex_ret_cond", CONDITIONAL),
    event(0xD2, 0x00, "ex_ret_cond_misp", MISSED_CONDITIONAL),
    // It lends its counter to the one below, and counts nothing itself.
    event(0xFFF, 0x00, "merge", NEVER),
];
