# A 32-bit x86 program with no libc: 500 calls of number 64, which is semget in the 64-bit table.
	.globl _start
_start:	mov $500, %esi
1:	mov $64, %eax
	int $0x80
	dec %esi
	jnz 1b
	mov $1, %eax
	xor %ebx, %ebx
	int $0x80
