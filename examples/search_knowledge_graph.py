"""
Shen et al. (2023), second experiment: tune a knowledge-graph embedding over their Table 4, by filtered MRR.
It needs PyKEEN (pip install pykeen), which offers all of that table but the DURA regularizer.
Trials train briefly (the paper's inexact inner problem), and the best setting is retrained for longer.
"""

import argparse
import logging

import optuna
import torch as th
from pykeen.datasets import get_dataset
from pykeen.evaluation import RankBasedEvaluator
from pykeen.losses import BCEWithLogitsLoss, CrossEntropyLoss, MarginRankingLoss, NSSALoss
from pykeen.models import ComplEx, RotatE, TransE
from pykeen.regularizers import PowerSumRegularizer
from pykeen.training import SLCWATrainingLoop

from sb3_crpn.tuning import CubicSampler

SAMPLERS = {
    "Random": optuna.samplers.RandomSampler,
    "TPE": optuna.samplers.TPESampler,
    "Cubic, as published": lambda seed: CubicSampler(seed=seed, **CubicSampler.PAPER_KWARGS),
    "Cubic": CubicSampler,
}
MODELS = {"TransE": TransE, "RotatE": RotatE, "ComplEx": ComplEx}
POWERS = {"FRO": 2, "NUC": 3, "None": None}


def suggest_loss(trial):
    name = trial.suggest_categorical("loss", ["MR", "BCE_mean", "BCE_sum", "BCE_adv", "CE"])
    if name == "MR":
        return MarginRankingLoss(margin=trial.suggest_categorical("gamma", [2, 4, 8]))
    if name in ("BCE_mean", "BCE_sum"):
        return BCEWithLogitsLoss(reduction=name.removeprefix("BCE_"))
    return NSSALoss() if name == "BCE_adv" else CrossEntropyLoss()


def mrr(trial, graph, held_out, epochs, args):
    initializer = trial.suggest_categorical("initializer", ["uniform", "xavier_normal", "xavier_uniform", "normal"])
    model = MODELS[trial.suggest_categorical("score_function", list(MODELS))](
        triples_factory=graph.training,
        embedding_dim=args.dimension,
        loss=suggest_loss(trial),
        entity_initializer=initializer,
        regularizer=None,
        random_seed=args.seed,
    )
    if power := POWERS[trial.suggest_categorical("regularizer", list(POWERS))]:
        model.append_weight_regularizer(list(model.parameters()), PowerSumRegularizer(weight=1e-3, p=power))
    SLCWATrainingLoop(
        model=model,
        triples_factory=graph.training,
        optimizer=th.optim.Adam(model.parameters(), lr=trial.suggest_categorical("learning_rate", [0.01, 0.001])),
        negative_sampler_kwargs=dict(num_negs_per_pos=trial.suggest_categorical("negatives", [32, 128, 256, 1024])),
        automatic_memory_optimization=False,
    ).train(graph.training, num_epochs=epochs, batch_size=128, use_tqdm=False, pin_memory=False)
    known = [graph.training.mapped_triples, graph.validation.mapped_triples]
    results = RankBasedEvaluator().evaluate(
        model, held_out.mapped_triples, 256, additional_filter_triples=known, use_tqdm=False
    )
    return results.get_metric("mrr")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--graph",
        default="Nations",
        choices=["Nations", "UMLS", "Kinships", "WN18RR", "FB15k237"],
        help="the last two are downloaded",
    )
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--epochs", type=int, default=2, help="for each trial; retraining takes five times as many")
    parser.add_argument("--dimension", type=int, default=8, help="the paper's is 100")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    for library in ("pykeen", "torch_max_mem"):
        logging.getLogger(library).setLevel(logging.ERROR)

    graph = get_dataset(dataset=args.graph)
    for name, make_sampler in SAMPLERS.items():
        study = optuna.create_study(direction="maximize", sampler=make_sampler(seed=args.seed))
        study.optimize(lambda trial: mrr(trial, graph, graph.validation, args.epochs, args), n_trials=args.trials)
        test = mrr(study.best_trial, graph, graph.testing, 5 * args.epochs, args)
        print(
            f"{name}: validation MRR {study.best_value:.3f}, test MRR after retraining {test:.3f}, {study.best_params}",
            flush=True,
        )
