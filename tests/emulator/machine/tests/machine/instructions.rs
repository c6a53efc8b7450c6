//! Known answers, worked out from the manual's definitions.

use crate::rig;

/// Each line is an instruction, and after `=` its result, whose register is `%p1`, `%h1`, `%r1` or `%d1`.
fn check(table: &str) {
    for line in table.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (code, expected) = line.split_once(" = ").unwrap();
        let destination = code
            .rsplit(';')
            .next()
            .unwrap()
            .split_whitespace()
            .nth(1)
            .unwrap();
        let store = match destination {
            "%p1," => "selp.u32 %r1, 1, 0, %p1; st.b32 [%m], %r1;",
            "%h1," => "st.b16 [%m], %h1;",
            "%r1," => "st.b32 [%m], %r1;",
            _ => "st.b64 [%m], %d1;",
        };
        for threads in [1, 32] {
            let kernel = rig::parse(100, "", &format!("{code}; {store}")).unwrap();
            let words = rig::run_alone(kernel, threads, None).unwrap().words;
            let found = u64::from(words[1]) << 32 | u64::from(words[0]);
            assert_eq!(format!("{found:x}"), expected, "{code}");
        }
    }
}

#[test]
fn integers() {
    check(
        "
        add.s32 %r1, 0x7fffffff, 1 = 80000000
        sub.u16 %h1, 1, 2 = ffff
        mul.lo.s32 %r1, -3, 5 = fffffff1
        mul.hi.s32 %r1, -3, 5 = ffffffff
        mul.hi.u32 %r1, -3, 5 = 4
        mul.hi.u64 %d1, -1, -1 = fffffffffffffffe
        mul.wide.u32 %d1, -1, 2 = 1fffffffe
        mul.wide.s32 %d1, -1, 2 = fffffffffffffffe
        mad.lo.s32 %r1, 3, 4, -2 = a
        div.s32 %r1, -7, 2 = fffffffd
        div.u32 %r1, -7, 2 = 7ffffffc
        rem.s32 %r1, -7, 2 = ffffffff
        div.s32 %r1, 0x80000000, -1 = 80000000
        min.s32 %r1, -1, 1 = ffffffff
        min.u32 %r1, -1, 1 = 1
        max.s64 %d1, -1, 1 = 1
        abs.s32 %r1, -5 = 5
        neg.s64 %d1, 1 = ffffffffffffffff
        setp.lt.s16 %p1, 0x8000, 0 = 1
        setp.lt.u16 %p1, 0x8000, 0 = 0
        setp.hs.u32 %p1, 2, 2 = 1
        mov.u32 %r1, 010 = 8
        add.s32 %r2, -1, 0; cvt.u64.u32 %d1, %r2 = ffffffff
        mov.b32 %r2, 0x180; cvt.s8.s32 %r1, %r2 = ffffff80
        mov.b32 %r2, -2; cvt.s64.s32 %d1, %r2 = fffffffffffffffe
    ",
    );
}

#[test]
fn carries() {
    check(
        "
        add.cc.u32 %r2, -1, 1; addc.u32 %r1, 5, 0 = 6
        add.cc.s32 %r2, 0x7fffffff, 1; addc.s32 %r1, 5, 0 = 5
        add.cc.u32 %r2, -1, 1; add.cc.u32 %r1, 5, 0 = 5
        add.cc.u32 %r2, -1, 1; addc.u32 %r2, 0, 0; addc.u32 %r1, 5, 0 = 6
        add.cc.u64 %d2, -1, 1; addc.cc.u64 %d2, -1, 0; addc.u64 %d1, 5, 0 = 6
        mov.b32 %r2, -1; add.cc.u32 %r2, %r2, 1; addc.u32 %r1, %r2, 0 = 1
        sub.cc.u32 %r2, 0, 1; subc.cc.u32 %r2, 0, 0; subc.u32 %r1, 5, 1 = 3
        mov.pred %p2, 0; sub.cc.u32 %r2, 0, 1; @%p2 sub.cc.u32 %r2, 1, 0; subc.u32 %r1, 5, 0 = 4
    ",
    );
}

#[test]
fn bits() {
    check(
        "
        shl.b32 %r1, 1, 32 = 0
        shr.s32 %r1, -8, 40 = ffffffff
        add.s32 %r2, -8, 0; shr.u32 %r1, %r2, 1 = 7ffffffc
        shr.b64 %d1, -1, 64 = 0
        not.b16 %h1, 1 = fffe
        mov.pred %p2, -1; not.pred %p1, %p2 = 0
        popc.b64 %r1, -1 = 40
        add.s32 %r2, -1, 0; popc.b32 %r1, %r2 = 20
        clz.b32 %r1, 0 = 20
        brev.b32 %r1, 3 = c0000000
        bfe.u32 %r1, 0x12345678, 8, 12 = 456
        bfe.s32 %r1, 0x00008000, 8, 8 = ffffff80
        bfe.s32 %r1, 0x80000000, 28, 8 = fffffff8
        bfe.u32 %r1, 0x80000000, 28, 8 = 8
        bfe.s32 %r1, -1, 4, 0 = 0
        bfi.b32 %r1, 0xabc, 0x11111111, 8, 8 = 1111bc11
        shf.l.wrap.b32 %r1, 0x80000000, 1, 33 = 3
        shf.r.clamp.b32 %r1, 5, 7, 40 = 7
        lop3.b32 %r1, 0xf0f0, 0xcccc, 0xaaaa, 0x1b = ffff1b1b
        prmt.b32 %r1, 0x03020180, 0x07060504, 0x8714 = ff070104
        mov.b64 %d1, {1, 2} = 200000001
        mov.b64 {%r2, %r3}, 0x500000003; sub.s32 %r1, %r3, %r2 = 2
        st.b8 [%m+64], 0x80; ld.s8 %r1, [%m+64] = ffffff80
        st.v4.b16 [%m+64], {1, 2, 3, 4}; ld.b64 %d1, [%m+64] = 4000300020001
    ",
    );
}

#[test]
fn floats() {
    check(
        "
        add.rn.f32 %r1, 0f3F800000, 0f33800000 = 3f800000
        add.rn.f32 %r1, 0f3F800001, 0f33800000 = 3f800002
        mul.rn.f32 %r1, 0f00800000, 0.5 = 400000
        sub.f32 %r1, 0f7F800000, 0f7F800000 = 7fffffff
        div.rn.f32 %r1, 1.0, 3.0 = 3eaaaaab
        add.rn.f64 %d1, 1.5, -0.25 = 3ff4000000000000
        fma.rn.f32 %r1, 0f3F800800, 0f3F800800, 0f00000001 = 3f801001
        fma.rn.f32 %r1, 0f3F800800, 0f3F800800, 0f80000001 = 3f801000
        min.f32 %r1, 0f7FC00000, 2.0 = 40000000
        min.f32 %r1, 0.0, 0f80000000 = 80000000
        max.f32 %r1, 0f80000000, 0.0 = 0
        neg.f16x2 %r1, 0x3c00bc00 = bc003c00
        add.rn.f16x2 %r1, 0x7bff3c00, 0x4c001000 = 7c003c00
        mul.rn.f16x2 %r1, 0x00010003, 0x38003800 = 2
        add.rn.bf16x2 %r1, 0x3f813f80, 0x3b803b80 = 3f823f80
        fma.rn.bf16 %h1, 0x3f83, 0x3fc0, 0x0001 = 3fc5
        setp.ne.f32 %p1, 0f7FC00000, 1.0 = 0
        setp.neu.f32 %p1, 0f7FC00000, 1.0 = 1
        setp.eq.f64 %p1, 0.0, -0.0 = 1
        setp.nan.f32 %p1, 1.0, 0f7FC00000 = 1
        add.rn.f32x2 %d1, 0x400000003f800000, 0xbf8000003f800000 = 3f80000040000000
        sub.rn.f32x2 %d1, 0x400000003f800000, 0xbf8000003f800000 = 4040000000000000
        fma.rn.f32x2 %d1, 0x400000003f800800, 0x400000003f800800, 0x3f80000000000001 = 40a000003f801001
        rcp.rn.f32 %r1, 3.0 = 3eaaaaab
        copysign.f32 %r1, -1.0, 2.0 = c0000000
        testp.finite.f32 %p1, 0f7F800000 = 0
        testp.infinite.f32 %p1, 0fFF800000 = 1
        testp.number.f32 %p1, 0f7F800000 = 1
        testp.notanumber.f32 %p1, 0f7FC00000 = 1
        testp.normal.f64 %p1, 0.0 = 1
        testp.subnormal.f32 %p1, 0f00000001 = 1
    ",
    );
}

#[test]
fn conversions() {
    check(
        "
        cvt.f32.f16 %r1, 0x0001 = 33800000
        cvt.f32.f16 %r1, 0xfc00 = ff800000
        cvt.rn.f16.f32 %h1, 65519.0 = 7bff
        cvt.rn.f16.f32 %h1, 65520.0 = 7c00
        cvt.rn.f16.f32 %h1, 0f33000000 = 0
        cvt.rn.f16.f32 %h1, 0f33000001 = 1
        cvt.rn.f16x2.f32 %r1, 1.0, -2.0 = 3c00c000
        cvt.rn.bf16x2.f32 %r1, 0f3F808000, 0f3F818000 = 3f803f82
        cvt.rn.bf16.f32 %h1, 0fFFC00000 = 7fff
        cvt.rn.satfinite.e4m3x2.f32 %h1, 1000.0, -1.0 = 7eb8
        cvt.rn.satfinite.e4m3x2.f32 %h1, 0f7FC00000, 0f3B000000 = 7f01
        cvt.rn.satfinite.e5m2x2.f32 %h1, 0fFF800000, 1.125 = fb3c
        cvt.rn.f16x2.e4m3x2 %r1, 0x7e7f = 5f007fff
        cvt.rn.f16x2.e5m2x2 %r1, 0x7c01 = 7c000100
        cvt.rn.f32.u32 %r1, 16777217 = 4b800000
        cvt.rn.f32.s32 %r1, -1 = bf800000
        cvt.rzi.s32.f32 %r1, -2.5 = fffffffe
        cvt.rni.s32.f32 %r1, 3.5 = 4
        cvt.rzi.u32.f32 %r1, -1.0 = 0
        cvt.rmi.f32.f32 %r1, -0.5 = bf800000
    ",
    );
}

#[test]
fn atomics() {
    check(
        "
        atom.cas.b64 %d2, [%m+64], 0, 7; atom.cas.b64 %d1, [%m+64], 0, 9 = 7
        red.min.s32 [%m+64], -4; red.min.u32 [%m+64], -2; ld.u32 %r1, [%m+64] = fffffffc
        atom.exch.b32 %r2, [%m+64], 5; atom.or.b32 %r1, [%m+64], 1 = 5
    ",
    );
}

#[test]
fn global_variables_can_only_be_read() {
    let tables = ".global .align 4 .b8 low[8] = {1, 2}; .global .u64 link = generic(low)+1;
        .global .u64 calls[1] = {test}; .global .u8 crowded[1] = {1, 2};";
    let run = |body| rig::run_alone(rig::parse(90, tables, body).unwrap(), 1, None);
    let body = "ld.global.u64 %d1, [link]; ld.u8 %r1, [%d1]; ld.u32 %r2, [low+4]; st.v2.u32 [%m], {%r1, %r2};";
    assert_eq!(run(body).unwrap().words[..2], [2, 0]);
    for (body, why) in [
        ("st.global.u8 [low], 0;", "can only read"),
        ("red.add.u32 [low], 1;", "can only read"),
        ("ld.global.u8 %r1, [low+8];", "of global variables"),
    ] {
        let stop = run(body).unwrap_err();
        assert!(format!("{stop:?}").contains(why), "{body}: {stop:?}");
    }
    for (body, why) in [
        (
            "mov.u64 %d1, calls;",
            "`mov.u64`: in `calls`, `test` is not a global variable",
        ),
        (
            "mov.u64 %d1, crowded;",
            "`mov.u64`: in `crowded`, there are too many values",
        ),
    ] {
        assert_eq!(rig::parse(90, tables, body).err().unwrap().message, why);
    }
}

#[test]
fn a_name_that_is_defined_twice_is_refused() {
    for definition in [
        ".shared .b8 twin[4];",
        ".global .b8 twin[1] = {1};",
        ".func twin() { ret; }",
    ] {
        assert!(
            crate::rig::parse(75, definition, "").is_ok(),
            "{definition}"
        );
        let refusal = crate::rig::parse(75, &definition.repeat(2), "").err();
        assert!(
            refusal
                .unwrap()
                .to_string()
                .contains("`twin` is defined twice")
        );
    }
}

#[test]
fn what_is_unknown_is_refused_with_its_line() {
    for (target, code, why) in [
        (
            90,
            "tanh.approx.f32 %r1, %r2;",
            "`tanh.approx.f32`: the interpreter does not know",
        ),
        (90, "add.ftz.f32 %r1, %r2, %r3;", "does not know"),
        (90, "ld.release.sys.u32 %r1, [%m];", "does not know"),
        (90, "ld.relaxed.u32 %r1, [%m];", "does not know"),
        (90, "ld.const.u32 %r1, [%m];", "does not know"),
        (90, "add.s32 %r1, %r2;", "takes 3 operands, not 2"),
        (90, "mov.u32 %r16, 1;", "`%r16` is not a declared register"),
        (90, "mov.u32 %r1, %clock;", "`%clock` is not a register"),
        (90, "st.global.nc.u32 [%m], 1;", "does not know"),
        (90, "fence.sc.sys 3;", "does not know"),
        (90, "vote.sync.any.pred {}, %p1, -1;", "does not know"),
        (90, "add.s64 %d1, %r1, 0;", "`%r1` is too narrow"),
        (90, "@%r1 ret;", "`%r1` is not a declared predicate"),
        (90, ".pragma \"nounroll\"; frob;", "`frob`"),
        (90, "bra $nowhere;", "`$nowhere` is not a label"),
        (90, "call absent;", "`absent` has no body"),
        (90, "mov.u32 %r1 1;", "`mov.u32`: expected `,`, not `1`"),
        (
            75,
            "add.rn.bf16x2 %r1, %r2, %r3;",
            "needs sm_90, but the target is sm_75",
        ),
        (90, "add.rn.f32x2 %d1, %d2, %d3;", "needs sm_100"),
        (90, "min.f32 %r1, %r2, %r3, %r4;", "needs sm_100"),
        (80, "min.relu.s32 %r1, %r2, %r3;", "needs sm_90"),
        (80, "cvt.rn.f16x2.e4m3x2 %r1, %h1;", "needs sm_89"),
    ] {
        let error = rig::parse(target, "", code).err().expect(code);
        assert!(
            error.message.contains(why) && error.line == rig::FIRST_LINE,
            "{code}: {error}"
        );
    }
    let error = rig::parse(90, ".func again { call again; }", "call again;")
        .err()
        .unwrap();
    assert_eq!(error.message, "`again` is recursive");
}
