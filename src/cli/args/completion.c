/* sluice completion: a script for each shell, from the tables of commands and flags. */
#include "cli/args/help.h"

#include <stdio.h>
#include <string.h>

/* What a shell offers for an operand or for a flag's value. */
enum offer { OFFER_NOTHING, OFFER_FILES, OFFER_FOLDERS, OFFER_CHOICES, OFFER_COMMANDS };

struct value {
    enum offer offer;
    const char *const *choices;
};

static struct value value_of(const char *placeholder, const char *const *choices)
{
    enum offer offer = choices                                                       ? OFFER_CHOICES
                       : !placeholder                                                ? OFFER_NOTHING
                       : strstr(placeholder, "FILE") || strstr(placeholder, "MODEL") ? OFFER_FILES
                       : strstr(placeholder, "DIR")                                  ? OFFER_FOLDERS
                       : strstr(placeholder, "COMMAND")                              ? OFFER_COMMANDS
                                                                                     : OFFER_NOTHING;
    return (struct value){offer, choices};
}

static bool has_words(struct value value)
{
    return value.offer == OFFER_CHOICES || value.offer == OFFER_COMMANDS;
}

static void print_words(struct value value)
{
    for (size_t i = 0; value.choices ? value.choices[i] != NULL : commands[i] != NULL; i++)
        printf("%s%s", i ? " " : "", value.choices ? value.choices[i] : commands[i]->name);
}

/* The first sentence, inside single quotes. Those of `special` get a backslash. */
static void print_gist(const char *text, const char *quote, const char *special)
{
    for (; *text && !(text[0] == '.' && (!text[1] || text[1] == ' ')); text++)
        if (*text == '\'')
            fputs(quote, stdout);
        else
            printf(strchr(special, *text) ? "\\%c" : "%c", *text);
}

/* Bash */

static void print_bash_offer(struct value value)
{
    if (!has_words(value)) {
        fputs(value.offer == OFFER_FILES     ? "paths=-f"
              : value.offer == OFFER_FOLDERS ? "paths=-d"
                                             : ":",
              stdout);
        return;
    }
    fputs("words='", stdout);
    print_words(value);
    putchar('\'');
}

static void print_bash_command(const struct command *command)
{
    printf("    %s)\n        case $previous in\n", command->name);
    EACH_FLAG(command) {
        if (flag->kind == FLAG_SWITCH)
            continue;
        printf("        %s%s%s) ", flag->name, flag->alias ? " | " : "", flag->alias ? flag->alias : "");
        print_bash_offer(value_of(flag->placeholder, flag->choices));
        puts(" ;;");
    }
    fputs("        *)\n            if [[ $word == -* ]]; then\n                words='", stdout);
    EACH_FLAG(command)
        printf("%s ", flag->name);
    fputs("'\n            else\n                ", stdout);
    print_bash_offer(value_of(command->operand, command->choices));
    puts("\n            fi\n            ;;\n        esac\n        ;;");
}

/* It needs neither the bash-completion package nor a bash newer than that of macOS. */
static void print_bash(void)
{
    puts("# shellcheck shell=bash\n"
         "_sluice() {\n"
         "    local word=$2 previous=$3 command=${COMP_WORDS[1]} words='' paths='' found\n"
         "    # Bash cuts --flag=value into three words.\n"
         "    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}\n"
         "    [[ $word == = ]] && word=''\n"
         "    ((COMP_CWORD == 1)) && command=help\n"
         "    case $command in");
    for (const struct command *const *command = commands; *command; command++)
        print_bash_command(*command);
    puts("    esac\n"
         "    ((COMP_CWORD == 1)) && [[ $word == -* ]] && words='--help --version'\n"
         "    [[ $paths ]] && compopt -o filenames 2>/dev/null\n"
         "    COMPREPLY=()\n"
         "    while IFS= read -r found; do\n"
         "        COMPREPLY+=(\"$found\")\n"
         "    done < <(compgen ${paths:+\"$paths\"} -W \"$words\" -- \"$word\")\n"
         "}\n"
         "complete -F _sluice sluice");
}

/* Zsh */

#define ZSH_QUOTE "'\\''"

static void print_zsh_offer(struct value value)
{
    if (!has_words(value)) {
        fputs(value.offer == OFFER_FILES     ? "_files"
              : value.offer == OFFER_FOLDERS ? "_files -/"
                                             : " ",
              stdout);
        return;
    }
    putchar('(');
    print_words(value);
    putchar(')');
}

static void print_zsh_command(const struct command *command)
{
    printf("    %s)\n        _arguments -S \\\n", command->name);
    EACH_FLAG(command) {
        printf("            '%s%s%s[", flag->kind == FLAG_LIST ? "*" : "", flag->name,
               flag->placeholder ? "=" : "");
        print_gist(flag->help, ZSH_QUOTE, "[]:\\");
        putchar(']');
        if (flag->placeholder) {
            printf(":%s:", flag->placeholder);
            print_zsh_offer(value_of(flag->placeholder, flag->choices));
        }
        puts("' \\");
    }
    fputs("            '*:argument:", stdout);
    print_zsh_offer(value_of(command->operand, command->choices));
    puts("'\n        ;;");
}

static void print_zsh(void)
{
    puts("#compdef sluice\n_sluice() {\n    local -a summaries=(");
    for (const struct command *const *command = commands; *command; command++) {
        printf("        '%s:", (*command)->name);
        print_gist((*command)->summary, ZSH_QUOTE, "\\");
        puts("'");
    }
    puts("    )\n"
         "    if ((CURRENT == 2)); then\n"
         "        _describe command summaries\n"
         "        return\n"
         "    fi\n"
         "    shift words\n"
         "    ((CURRENT--))\n"
         "    case $words[1] in");
    for (const struct command *const *command = commands; *command; command++)
        print_zsh_command(*command);
    puts("    esac\n"
         "}\n"
         "# From a folder of fpath this file is the function's body. Else it is being sourced.\n"
         "if [[ $funcstack[1] == _sluice ]]; then _sluice \"$@\"; else compdef _sluice sluice; fi");
}

/* Fish */

static void print_fish_offer(struct value value)
{
    if (!has_words(value)) {
        fputs(value.offer == OFFER_FILES     ? " -F"
              : value.offer == OFFER_FOLDERS ? " -a '(__fish_complete_directories)'"
                                             : "",
              stdout);
        return;
    }
    fputs(" -a '", stdout);
    print_words(value);
    putchar('\'');
}

static void end_fish_line(const char *description)
{
    fputs(" -d '", stdout);
    print_gist(description, "\\'", "\\");
    puts("'");
}

static void print_fish_command(const struct command *command)
{
    struct value operand = value_of(command->operand, command->choices);
    printf("\ncomplete -c sluice -n __fish_use_subcommand -a %s", command->name);
    end_fish_line(command->summary);
    if (operand.offer) {
        printf("complete -c sluice -n '__sluice_runs %s'", command->name);
        print_fish_offer(operand);
        putchar('\n');
    }
    EACH_FLAG(command) {
        struct value value = value_of(flag->placeholder, flag->choices);
        printf("complete -c sluice -n '__sluice_runs %s' -l %s", command->name, flag->name + strlen("--"));
        if (flag->placeholder)
            fputs(value.offer == OFFER_FILES ? " -r" : " -x", stdout);
        print_fish_offer(value);
        end_fish_line(flag->help);
    }
}

static void print_fish(void)
{
    puts("function __sluice_runs\n"
         "    set -l words (commandline -opc)\n"
         "    test \"$words[2]\" = $argv[1]\n"
         "end\n"
         "complete -c sluice -f");
    for (const struct command *const *command = commands; *command; command++)
        print_fish_command(*command);
}

static bool print_script(const struct arguments *arguments, struct console *console, sl_error *error)
{
    (void)console, (void)error;
    const char *shell = arguments->model;
    (strcmp(shell, "bash") == 0 ? print_bash : strcmp(shell, "zsh") == 0 ? print_zsh : print_fish)();
    return true;
}

static const struct example examples[] = {
    {"eval \"$(sluice completion bash)\"", "In ~/.bashrc."},
    {"source <(sluice completion zsh)", "In ~/.zshrc, after compinit."},
    {"sluice completion fish > ~/.config/fish/completions/sluice.fish", "Once."},
    {0},
};

const struct command completion_command = {
    .name = "completion",
    .operand = "SHELL",
    .summary = "Print a script that completes commands and flags",
    .description =
        "Prints a script with which the Tab key completes commands, flags and their values. SHELL is "
        "bash, zsh or fish.",
    .groups = FLAG_GROUPS(&help_flags),
    .examples = examples,
    .choices = (const char *const[]){"bash", "zsh", "fish", NULL},
    .run = print_script,
};
