//! The executor's side of a pass, under a layer of plain candle and its autograd.

use std::sync::Arc;

use candle_core::{D, DType, Device, Result, Tensor, Var};
use shardlock_core::{Bytes, Part, Pool, Role, Transition};
use shardlock_gpu::device::Span;
use shardlock_gpu::ranks::{Choice, Rank, Selection, TIMEOUT};
use shardlock_gpu::{Error, Executor, Initial, Setup, Source};
use shardlock_model::memory::Settings;
use shardlock_model::{Architecture, Dtype};

use crate::fixtures::{assert_close, wave};

/// Three ranks divide none of its tensors evenly.
const RANKS: usize = 3;
const CONFIG: &str = r#"{ "model_type": "llama", "vocab_size": 8, "hidden_size": 8,
    "intermediate_size": 13, "num_hidden_layers": 1, "num_attention_heads": 1 }"#;
const LAYER: usize = 1;

/// The mean square of a Llama layer's output, with the weights in the order of its unit.
fn loss(weights: &[Var], rank: usize) -> Result<Tensor> {
    let [first, q, k, v, o, second, gate, up, down] = weights else { panic!("not a Llama layer") };
    let norm = |x: &Tensor, weight: &Tensor| {
        x.broadcast_div(&x.sqr()?.mean_keepdim(D::Minus1)?.sqrt()?)?.broadcast_mul(weight)
    };
    let linear = |x: &Tensor, weight: &Tensor| x.matmul(&weight.t()?);
    let x = Tensor::from_vec(wave(&rank.to_string(), 40), (5, 8), &Device::Cpu)?;
    let h = norm(&x, first)?;
    let causal = Tensor::tril2(5, DType::F32, &Device::Cpu)?;
    let odds = (linear(&linear(&h, q)?, &linear(&h, k)?)?.exp()? * causal)?;
    let attended = odds.broadcast_div(&odds.sum_keepdim(1)?)?.matmul(&linear(&h, v)?)?;
    let x = (x + linear(&attended, o)?)?;
    let h = norm(&x, second)?;
    (x + linear(&(linear(&h, gate)?.silu()? * linear(&h, up)?)?, down)?)?.sqr()?.mean_all()
}

fn gradients(model: &Architecture, values: Vec<Vec<f32>>, rank: usize) -> Vec<Vec<f32>> {
    let variables = model.units[LAYER].tensors.iter().zip(values).map(|(tensor, values)| {
        let shape = Vec::from_iter(tensor.shape.iter().map(|&size| size as usize));
        Var::from_vec(values, shape, &Device::Cpu).unwrap()
    });
    let variables = Vec::from_iter(variables);
    let store = loss(&variables, rank).unwrap().backward().unwrap();
    let flat = |variable| store.get(variable).unwrap().flatten_all().unwrap().to_vec1().unwrap();
    variables.iter().map(|variable| flat(variable.as_tensor())).collect()
}

fn blank(model: &Architecture) -> Vec<Vec<f32>> {
    model.units[LAYER].tensors.iter().map(|it| vec![0.0; it.elements() as usize]).collect()
}

/// This rank's rows of each gradient, after every rank has handed in its own.
fn through_the_executor(setup: &Setup, Rank { card, group }: Rank) -> Vec<Vec<f32>> {
    let rank = group.rank();
    let model = &setup.models[0].architecture;
    let (actor, _) = setup.spec.each_model().next().unwrap();
    let mut executor = Executor::new(setup, card, group).unwrap();
    for step in [Transition::load, Transition::Shard, Transition::BuildOptimizer] {
        executor.run(step(actor)).unwrap();
    }
    let pass = executor.work(Transition::backward(actor), |pass| {
        let mut values = blank(model);
        pass.gather_into(LAYER, &Vec::from_iter(values.iter_mut().map(|it| Span::of_mut(it))))?;
        let gradients = gradients(model, values, rank);
        pass.reduce_from(
            LAYER,
            Dtype::F32,
            &Vec::from_iter(gradients.iter().map(|it| Span::of(it))),
        )
    });
    assert_eq!(pass, Ok::<(), Error>(()));
    let view = executor.views(actor.part(Part::Grads))[0];
    let rows = view.layout().unit(LAYER).map(|index| {
        let mut rows = vec![0_f32; view.slice(index).elements() as usize];
        view.read(index, bytemuck::cast_slice_mut(&mut rows)).unwrap();
        rows
    });
    rows.collect()
}

#[test]
fn a_gathered_layer_gets_the_gradients_of_plain_candle() {
    let model = Architecture::from_config(CONFIG).unwrap();
    let source = Initial(3);
    let mut setup = Setup::colocated(Pool::new(RANKS as u32, Bytes::mib(64)));
    setup.spec.supplied_batches = true;
    let settings =
        Settings::default().with(|it| (it.compute, it.shards) = (Dtype::F32, RANKS as u32));
    setup.add_model("actor", Role::Actor, &model, &settings, Arc::new(source)).unwrap();
    let selection = Selection::new(Choice::Host, RANKS, Bytes::ZERO).unwrap();
    let shards = std::thread::scope(|scope| {
        let ranks = selection.open(Bytes::mib(64), TIMEOUT).unwrap().into_iter();
        let threads =
            Vec::from_iter(ranks.map(|it| scope.spawn(|| through_the_executor(&setup, it))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    });

    let mut values = blank(&model);
    for (tensor, values) in model.units[LAYER].tensors.iter().zip(&mut values) {
        source
            .read(tensor, 0..tensor.elements(), Dtype::F32, bytemuck::cast_slice_mut(values))
            .unwrap();
    }
    let plain = Vec::from_iter((0..RANKS).map(|rank| gradients(&model, values.clone(), rank)));
    for (index, tensor) in model.units[LAYER].tensors.iter().enumerate() {
        let mean =
            |at| plain.iter().map(|it: &Vec<Vec<f32>>| -> f32 { it[index][at] }).sum::<f32>();
        let expected =
            Vec::from_iter((0..values[index].len()).map(|at: usize| mean(at) / RANKS as f32));
        let largest = expected.iter().fold(0_f32, |largest, it| largest.max(it.abs()));
        assert!(largest > 0.0, "{} has no gradient", tensor.name);
        let found = Vec::from_iter(shards.iter().flat_map(|shard| shard[index].clone()));
        assert_close(&tensor.name, &found, &expected, largest * 1e-5);
    }
}
