// Reading lines, words and numbers from text that need not end with a zero byte.
#pragma once

#include "chess/bits.h"

#define BLANKS " \n\r\t"
#define MAX_COUNT 65535 // of plies or moves; larger counts are clamped to this

// The text that is left to read.
typedef struct {
    const uint8_t *at, *end;
} Scanner;

// The next character, or 0 at the end.
INLINE int peek(const Scanner *s) { return s->at < s->end ? *s->at : 0; }
INLINE bool at_end(const Scanner *s) { return s->at == s->end; }
INLINE bool is_digit(int c) { return c >= '0' && c <= '9'; }
INLINE bool is_letter(int c) { return (c | 32) >= 'a' && (c | 32) <= 'z'; }

INLINE bool take_char(Scanner *s, int c) {
    bool found = peek(s) == c;
    s->at += found;
    return found;
}

INLINE bool is_any_of(int c, const char *set) {
    for (; *set; set++)
        if (c == (uint8_t)*set)
            return true;
    return false;
}

INLINE void skip_any_of(Scanner *s, const char *set) {
    while (is_any_of(peek(s), set))
        s->at++;
}

// Take `word`, given in lower case, if it comes next in either case and nothing is joined to it.
INLINE bool take_word(Scanner *s, const char *word) {
    Scanner rest = *s;
    for (const uint8_t *c = (const uint8_t *)word; *c; c++)
        if (!take_char(&rest, *c) && !(is_letter(*c) && take_char(&rest, *c ^ 32)))
            return false;
    if (is_letter(peek(&rest)) || is_digit(peek(&rest)) || is_any_of(peek(&rest), "./"))
        return false;
    *s = rest;
    return true;
}

// The next line, without its ending, a byte-order mark or the blanks around it.
Scanner take_line(Scanner *text);

// -1 after a minus, and otherwise 1.
int take_sign(Scanner *s);

// Both of these leave the scanner where it was if they return false.
INLINE bool take_count(Scanner *s, int *count) {
    if (!is_digit(peek(s)))
        return false;
    for (*count = 0; is_digit(peek(s)); s->at++) {
        *count = 10 * *count + (*s->at - '0');
        *count = *count > MAX_COUNT ? MAX_COUNT : *count;
    }
    return true;
}

bool take_number(Scanner *s, bool decimal_comma, double *number);
