//! The integer instructions that the host can run for the guest, and the care that some need.

use iced_x86::{Code, Mnemonic, OpKind, Register};

use super::address::{Address, home};
use super::builder::Builder;
use super::encode::Binary;
use super::flags::Flags;
use super::gate::{self, Registers};
use super::item::{Fate, Item};
use super::layout::{GUEST_RAX, R11, RAX, SCRATCH, STATUS};
use super::memory::Demand;
use super::operands::{Usage, aim_at, host_register, only_general_registers, rename};
use super::section::Condition;
use crate::exec::{is_hint, operand_size};
use crate::op::{IMMEDIATE, MEMORY, Op};
use crate::status::Status;

/// These lists stand in for `Code::op_code`, whose first use builds a table that costs as much
/// as translating thousands of instructions. The gate refuses a form that is missing from one.
#[rustfmt::skip]
fn is_tied_to_accumulator(code: Code) -> bool {
    use Code::*;
    matches!(
        code,
        Add_AL_imm8 | Add_AX_imm16 | Add_EAX_imm32 | Add_RAX_imm32
            | Adc_AL_imm8 | Adc_AX_imm16 | Adc_EAX_imm32 | Adc_RAX_imm32
            | Sub_AL_imm8 | Sub_AX_imm16 | Sub_EAX_imm32 | Sub_RAX_imm32
            | Sbb_AL_imm8 | Sbb_AX_imm16 | Sbb_EAX_imm32 | Sbb_RAX_imm32
            | And_AL_imm8 | And_AX_imm16 | And_EAX_imm32 | And_RAX_imm32
            | Or_AL_imm8 | Or_AX_imm16 | Or_EAX_imm32 | Or_RAX_imm32
            | Xor_AL_imm8 | Xor_AX_imm16 | Xor_EAX_imm32 | Xor_RAX_imm32
            | Cmp_AL_imm8 | Cmp_AX_imm16 | Cmp_EAX_imm32 | Cmp_RAX_imm32
            | Test_AL_imm8 | Test_AX_imm16 | Test_EAX_imm32 | Test_RAX_imm32
            | Xchg_r16_AX | Xchg_r32_EAX | Xchg_r64_RAX
    )
}

/// The form that 64-bit code has for one of 32-bit code.
fn in_64_bit_code(code: Code) -> Code {
    use Code::*;
    match code {
        Inc_r16 => Inc_rm16,
        Inc_r32 => Inc_rm32,
        Dec_r16 => Dec_rm16,
        Dec_r32 => Dec_rm32,
        Add_rm8_imm8_82 => Add_rm8_imm8,
        Adc_rm8_imm8_82 => Adc_rm8_imm8,
        Sub_rm8_imm8_82 => Sub_rm8_imm8,
        Sbb_rm8_imm8_82 => Sbb_rm8_imm8,
        And_rm8_imm8_82 => And_rm8_imm8,
        Or_rm8_imm8_82 => Or_rm8_imm8,
        Xor_rm8_imm8_82 => Xor_rm8_imm8,
        Cmp_rm8_imm8_82 => Cmp_rm8_imm8,
        same => same,
    }
}

impl Builder {
    /// Emits `item` and returns true, or emits nothing.
    pub fn integer(&mut self, item: &Item, following: &[Item], after: Fate) -> bool {
        use Mnemonic::*;
        let mut item = *item;
        item.instruction.set_code(in_64_bit_code(item.instruction.code()));
        let item = &item;
        let instruction = &item.instruction;
        if is_hint(instruction) || matches!(instruction.mnemonic(), Lfence | Mfence | Sfence) {
            return true;
        }
        if !only_general_registers(instruction) || !gate::host_has_all_of(instruction) {
            return false;
        }
        let mut usage = match instruction.mnemonic() {
            // Vendors differ on how much this reads.
            Movsxd if operand_size(instruction, 0) == 2 => return false,
            Mov | Movnti | Movzx | Movsx | Movsxd | Popcnt => Usage::REPLACE,
            Add | Adc | Sub | Sbb | And | Or | Xor | Inc | Dec | Neg | Not | Crc32 => Usage::UPDATE,
            Movbe | Lzcnt | Tzcnt | Andn | Bextr | Blsi | Blsmsk | Blsr => Usage::REPLACE,
            Bzhi | Pdep | Pext | Rorx | Sarx | Shlx | Shrx => Usage::REPLACE,
            Mulx => Usage { writes_second: true, ..Usage::REPLACE },
            Adcx | Adox => Usage::UPDATE,
            Cmp | Test | Clc | Stc | Cmc => Usage::READ,
            Xchg if item.op.dst == MEMORY && operand_size(instruction, 0) > 1 => {
                return self.exchange(item);
            }
            Xchg | Xadd => Usage::EXCHANGE,
            Imul if instruction.op_count() > 1 => Usage::UPDATE,
            Mul | Imul | Cbw | Cwde | Cdqe | Cwd | Cdq | Cqo => Usage::READ.with_accumulator(),
            // Vendors differ on what becomes of the upper half of a register destination.
            Cmpxchg if item.op.dst == MEMORY => Usage::READ.with_accumulator(),
            Bswap if operand_size(instruction, 0) >= 4 => Usage::UPDATE,
            Rol | Ror | Shl | Sal | Shr | Sar | Shld | Shrd => {
                return self.shift(item, following, after);
            }
            Bt => return self.bit_test(item, Usage::READ, following),
            Bts | Btr | Btc => return self.bit_test(item, Usage::UPDATE, following),
            Bsf | Bsr => return self.bit_scan(item),
            Div | Idiv => return self.divide(item),
            Cmovo | Cmovno | Cmovb | Cmovae | Cmove | Cmovne | Cmovbe | Cmova | Cmovs | Cmovns
            | Cmovp | Cmovnp | Cmovl | Cmovge | Cmovle | Cmovg => Usage::UPDATE,
            Seto | Setno | Setb | Setae | Sete | Setne | Setbe | Seta | Sets | Setns | Setp
            | Setnp | Setl | Setge | Setle | Setg => Usage::UPDATE,
            _ => return false,
        };
        usage.accumulator |= is_tied_to_accumulator(instruction.code());
        self.emit_as_it_is(item, usage, following)
    }

    /// The host's XCHG would lock, and a host may punish or kill for a lock across cache lines.
    fn exchange(&mut self, item: &Item) -> bool {
        let size = operand_size(&item.instruction, 0);
        if size < 4 {
            return false;
        }
        let memory = self.check(Demand::of(item));
        let memory = self.free_rax(memory);
        let place = self.within(&memory, 0, size, true);
        self.code.onto_register(Binary::Mov, size, RAX, place);
        emit!(self.code ; mov [BYTE r15 + SCRATCH], rax);
        let new = self.read_register(item.op.src, RAX);
        self.code.with_register(Binary::Mov, size, place, new);
        emit!(self.code ; mov rax, [BYTE r15 + SCRATCH]);
        self.write_register(item.op.src, RAX);
        true
    }

    fn shift(&mut self, item: &Item, following: &[Item], after: Fate) -> bool {
        let instruction = &item.instruction;
        let bits = 8 * operand_size(instruction, 0) as u64;
        let count_mask = if bits == 64 { 63 } else { 31 };
        let rotates = matches!(instruction.mnemonic(), Mnemonic::Rol | Mnemonic::Ror);
        let changed = if rotates { Status::CF | Status::OF } else { Status::ALL };
        let by_cl = instruction.op_kind(instruction.op_count() - 1) == OpKind::Register;
        let count = item.op.imm & count_mask;
        let plain = if by_cl { bits >= 32 && !item.has_memory } else { (1..bits).contains(&count) };
        let Some(renamed) = rename(item, Usage::UPDATE).filter(|_| plain) else { return false };

        if !by_cl {
            let memory = self.provide_operands(item, &renamed, following);
            self.emit_renamed(&renamed, memory);
            let undefined = changed & (Status::AF | if count == 1 { 0 } else { Status::OF });
            self.note_written(changed & !undefined, undefined);
        } else if after == Fate::Dead {
            self.flags = Flags::default();
            self.emit_renamed(&renamed, None);
        } else {
            self.retire_flags();
            emit!(self.code ; mov [BYTE r15 + SCRATCH], ecx);
            self.emit_renamed(&renamed, None);
            emit!(self.code
                ; lahf
                ; seto al
                ; mov r11d, [BYTE r15 + SCRATCH]
                ; and r11d, BYTE count_mask as i8
            );
            let no_shift = self.code.jump(Condition::E);
            emit!(self.code
                ; cmp r11d, 1
                ; sete r11b
                ; or r11d, (changed & !(Status::AF | Status::OF)).into()
                ; and eax, r11d
                ; and DWORD [BYTE r15 + STATUS], (!changed).into()
                ; or [BYTE r15 + STATUS], eax
            );
            self.code.land(no_shift);
        }
        true
    }

    fn bit_test(&mut self, item: &Item, usage: Usage, following: &[Item]) -> bool {
        let Item { instruction, op, .. } = item;
        if op.dst != MEMORY || op.src == IMMEDIATE {
            return self.emit_as_it_is(item, usage, following);
        }
        // The bit offset can reach anywhere, so it goes into the address that is checked.
        let size = operand_size(instruction, 0);
        let suits = size >= 4 && usize::from(op.address_size) == self.word();
        let Some(mut renamed) = rename(item, usage).filter(|_| suits) else { return false };
        let address = Address { bit_offset: Some((op.src, size as u8)), ..Address::of(item) };
        self.retire_flags();
        let memory = self.check(Demand::new(address, size, op.traits));
        let memory = self.free_rax(memory);
        self.code.onto_register(Binary::Mov, 4, RAX, home(op.src));
        aim_at(&mut renamed.instruction, &memory);
        renamed.instruction.set_op1_register(host_register(RAX, size));
        self.emit_gated(&renamed.instruction, Some(&memory), Registers::general(RAX));
        self.note_flags(instruction);
        true
    }

    /// Loads the first or second operand, of 4 or 8 bytes, into R11.
    pub fn operand_to_r11(&mut self, item: &Item, place: u8, size: usize) {
        let source = if place == MEMORY {
            let memory = self.check(Demand::new(Address::of(item), size, Op::LOADS));
            self.within(&memory, 0, size, false)
        } else {
            home(place)
        };
        self.code.onto_register(Binary::Mov, size, R11, source);
    }

    /// What a zero source does to the destination is not left to the host.
    fn bit_scan(&mut self, item: &Item) -> bool {
        if item.instruction.op0_register() < Register::EAX {
            return false;
        }
        self.operand_to_r11(item, item.op.src, operand_size(&item.instruction, 0));
        let destination = self.read_register(item.op.dst, RAX);
        match item.instruction.mnemonic() {
            Mnemonic::Bsf => emit!(self.code ; bsf r11, r11),
            _ => emit!(self.code ; bsr r11, r11),
        }
        emit!(self.code ; cmovnz Rq(destination), r11);
        if destination == RAX {
            self.write_register(item.op.dst, RAX);
        }
        self.note_written(Status::ZF, Status::ALL & !Status::ZF);
        true
    }

    /// Bails out unless the host is sure not to fault.
    fn divide(&mut self, item: &Item) -> bool {
        let size = operand_size(&item.instruction, 0);
        if size < 4 {
            return false;
        }
        self.clobber_flags();
        self.operand_to_r11(item, item.op.dst, size);
        let signed = item.instruction.mnemonic() == Mnemonic::Idiv;
        if signed {
            // The dividend fits in its lower half, and the divisor is neither 0 nor -1.
            match size {
                8 => emit!(self.code ; mov rax, Rq(GUEST_RAX) ; sar rax, 63 ; cmp rax, rdx),
                _ => emit!(self.code ; mov eax, Rd(GUEST_RAX) ; sar eax, 31 ; cmp eax, edx),
            }
            self.bail_if(Condition::NE);
            match size {
                8 => emit!(self.code ; lea rax, [r11 + 1] ; cmp rax, 1),
                _ => emit!(self.code ; lea eax, [r11 + 1] ; cmp eax, 1),
            }
            self.bail_if(Condition::BE);
        } else {
            match size {
                8 => emit!(self.code ; cmp rdx, r11),
                _ => emit!(self.code ; cmp edx, r11d),
            }
            self.bail_if(Condition::AE);
        }
        emit!(self.code ; mov rax, Rq(GUEST_RAX));
        match (signed, size) {
            (true, 8) => emit!(self.code ; idiv r11),
            (true, _) => emit!(self.code ; idiv r11d),
            (false, 8) => emit!(self.code ; div r11),
            (false, _) => emit!(self.code ; div r11d),
        }
        emit!(self.code ; mov Rq(GUEST_RAX), rax);
        self.note_written(0, Status::ALL);
        true
    }
}
