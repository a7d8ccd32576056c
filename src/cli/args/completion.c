/* sluice completion: a script for each shell, from the tables of commands and flags. */
#include "cli/args/command.h"

#include <string.h>

/* What a shell offers for an operand or for a flag's value. */
enum offer { OFFER_NOTHING, OFFER_FILES, OFFER_FOLDERS, OFFER_CHOICES, OFFER_COMMANDS };

/* How a shell spells each offer. Choices and commands are a list of words between `open` and `close`. */
struct shell_syntax {
    const char *offers[OFFER_CHOICES], *open, *close;
};

static const struct shell_syntax bash = {{":", "paths=-f", "paths=-d"}, "words='", "'"};
static const struct shell_syntax zsh = {{" ", "_files", "_files -/"}, "(", ")"};
static const struct shell_syntax fish = {{"", " -F", " -a '(__fish_complete_directories)'"}, " -a '", "'"};

static enum offer offer_for(const char *placeholder, const char *const *choices)
{
    if (choices)
        return OFFER_CHOICES;
    if (!placeholder)
        return OFFER_NOTHING;
    if (strstr(placeholder, "FILE") || strstr(placeholder, "MODEL"))
        return OFFER_FILES;
    if (strstr(placeholder, "DIR"))
        return OFFER_FOLDERS;
    return strstr(placeholder, "COMMAND") ? OFFER_COMMANDS : OFFER_NOTHING;
}

static void print_offer(const struct shell_syntax *shell, const char *placeholder, const char *const *choices)
{
    enum offer offer = offer_for(placeholder, choices);
    if (offer < OFFER_CHOICES) {
        fputs(shell->offers[offer], stdout);
        return;
    }
    fputs(shell->open, stdout);
    for (size_t i = 0; choices ? choices[i] != NULL : commands[i] != NULL; i++)
        printf("%s%s", i ? " " : "", choices ? choices[i] : commands[i]->name);
    fputs(shell->close, stdout);
}

/* Prints a text's first sentence for use inside single quotes. `quote` replaces each single quote, and the
 * characters in `special` get a backslash. */
static void print_first_sentence(const char *text, const char *quote, const char *special)
{
    for (; *text && !(text[0] == '.' && (!text[1] || text[1] == ' ')); text++)
        if (*text == '\'')
            fputs(quote, stdout);
        else
            printf(strchr(special, *text) ? "\\%c" : "%c", *text);
}

/* Bash */

static void print_bash_command(const struct command *command)
{
    printf("    %s)\n        case $previous in\n", command->name);
    EACH_FLAG(command) {
        if (flag->kind == FLAG_SWITCH)
            continue;
        printf("        %s%s%s) ", flag->name, flag->alias ? " | " : "", flag->alias ? flag->alias : "");
        print_offer(&bash, flag->placeholder, flag->choices);
        puts(" ;;");
    }
    fputs("        *)\n            if [[ $word == -* ]]; then\n                words='", stdout);
    EACH_FLAG(command)
        printf("%s ", flag->name);
    fputs("'\n            else\n                ", stdout);
    print_offer(&bash, command->operand, command->choices);
    puts("\n            fi\n            ;;\n        esac\n        ;;");
}

/* The script needs neither the bash-completion package nor a bash newer than that of macOS. */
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

static void print_zsh_command(const struct command *command)
{
    printf("    %s)\n        _arguments -S \\\n", command->name);
    EACH_FLAG(command) {
        printf("            '%s%s%s[", flag->kind == FLAG_LIST ? "*" : "", flag->name,
               flag->placeholder ? "=" : "");
        print_first_sentence(flag->help, ZSH_QUOTE, "[]:\\");
        putchar(']');
        if (flag->placeholder) {
            printf(":%s:", flag->placeholder);
            print_offer(&zsh, flag->placeholder, flag->choices);
        }
        puts("' \\");
    }
    fputs("            '*:argument:", stdout);
    print_offer(&zsh, command->operand, command->choices);
    puts("'\n        ;;");
}

static void print_zsh(void)
{
    puts("#compdef sluice\n_sluice() {\n    local -a summaries=(");
    for (const struct command *const *command = commands; *command; command++) {
        printf("        '%s:", (*command)->name);
        print_first_sentence((*command)->summary, ZSH_QUOTE, "\\");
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

static void end_fish_line(const char *description)
{
    fputs(" -d '", stdout);
    print_first_sentence(description, "\\'", "\\");
    puts("'");
}

static void print_fish_command(const struct command *command)
{
    printf("\ncomplete -c sluice -n __fish_use_subcommand -a %s", command->name);
    end_fish_line(command->summary);
    if (offer_for(command->operand, command->choices) != OFFER_NOTHING) {
        printf("complete -c sluice -n '__sluice_runs %s'", command->name);
        print_offer(&fish, command->operand, command->choices);
        putchar('\n');
    }
    EACH_FLAG(command) {
        printf("complete -c sluice -n '__sluice_runs %s' -l %s", command->name, flag->name + strlen("--"));
        if (flag->placeholder)
            fputs(offer_for(flag->placeholder, flag->choices) == OFFER_FILES ? " -r" : " -x", stdout);
        print_offer(&fish, flag->placeholder, flag->choices);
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
    if (text_equals(arguments->model, "bash"))
        print_bash();
    else if (text_equals(arguments->model, "zsh"))
        print_zsh();
    else
        print_fish();
    return true;
}

const struct command completion_command = {
    .name = "completion",
    .operand = "SHELL",
    .summary = "Print a script that completes commands and flags",
    .description =
        "Prints a script with which the Tab key completes commands, flags and their values. SHELL is "
        "bash, zsh or fish.",
    .groups = FLAG_GROUPS(&help_flags),
    .examples = {{"eval \"$(sluice completion bash)\"", "In ~/.bashrc."},
                 {"source <(sluice completion zsh)", "In ~/.zshrc, after compinit."},
                 {"sluice completion fish > ~/.config/fish/completions/sluice.fish", "Once."}},
    .choices = (const char *const[]){"bash", "zsh", "fish", NULL},
    .run = print_script,
};
